//! Reduces a path to the forms under which an origin may route it.

use percent_encoding::percent_decode_str;

/// The suffixes that are taken for a format even after a name, which may itself contain a dot.
const FORMAT_SUFFIXES: [&str; 16] = [
    "api", "atom", "csv", "htm", "html", "js", "json", "jsonl", "jsonp", "ndjson", "pdf", "rss",
    "txt", "xml", "yaml", "yml",
];
const UUID_LENGTH: usize = 36;

/// A path's variants, each percent-decoded, in lower case, and without empty segments.
#[derive(Debug, PartialEq)]
pub struct NormalizedPath {
    /// Origins differ on whether `%2F` ends a segment, so there may be two.
    literal: Vec<String>,
    /// Also the variants without `;parameters` and a format suffix, the most canonical first.
    /// Empty if there are no such variants.
    lenient: Vec<String>,
}

impl NormalizedPath {
    /// `None` if any variant has a `.` or `..` segment.
    pub fn parse(path: &str) -> Option<Self> {
        let literal = decode_segments(path);
        if !literal.iter().any(|variant| variant.contains([';', '.'])) {
            return Some(Self { literal, lenient: Vec::new() });
        }

        // Servers differ on whether they strip parameters before or after decoding.
        let mut variants = decode_segments(&strip_parameters(path));
        variants.extend(literal.iter().map(|variant| strip_parameters(variant)));
        variants.extend(literal.iter().cloned());
        let is_dot_segment = |segment: &str| segment == "." || segment == "..";
        if variants.iter().any(|variant| variant.split('/').any(is_dot_segment)) {
            return None;
        }

        let (mut lenient, mut unusual) = (Vec::new(), Vec::new());
        for variant in &variants {
            let (directory, last_segment) = variant.rsplit_once('/').unwrap_or_default();
            let join =
                |stem: &str| [directory, "/", stem].concat().trim_end_matches('/').to_owned();
            match last_segment.rsplit_once('.') {
                Some((stem, suffix)) if is_format_suffix(stem, suffix) => lenient.push(join(stem)),
                Some((stem, _)) => unusual.push(join(stem)),
                None => {}
            }
            unusual.extend(last_segment.split_once('.').map(|(stem, _)| join(stem)));
        }
        lenient.extend(variants.into_iter().chain(unusual));
        lenient.dedup();
        Some(Self { literal, lenient })
    }

    pub(super) fn literal_variants(&self) -> &[String] {
        &self.literal
    }

    pub(super) fn all_variants(&self) -> &[String] {
        if self.lenient.is_empty() { &self.literal } else { &self.lenient }
    }
}

/// Whether `stem.suffix` names the same thing as `stem`: `7.json` and `7.foo` do, `john.doe` does not.
fn is_format_suffix(stem: &str, suffix: &str) -> bool {
    let is_number = stem.bytes().all(|byte| byte.is_ascii_digit());
    let is_uuid = stem.len() == UUID_LENGTH
        && stem.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let is_word = suffix.starts_with(char::is_alphabetic);
    FORMAT_SUFFIXES.contains(&suffix) || ((is_number || is_uuid) && is_word)
}

/// Returns the variant in which `%2F` ends a segment, then the one in which it does not, if that
/// differs. The root is the empty string.
fn decode_segments(path: &str) -> Vec<String> {
    // URL parsers read a backslash as a slash.
    const SEPARATORS: [char; 2] = ['/', '\\'];
    let (mut split, mut unsplit) = (String::with_capacity(path.len()), String::new());
    let has_escapes = path.contains('%');
    for segment in path.split(SEPARATORS).filter(|segment| !segment.is_empty()) {
        let decoded = percent_decode_str(segment).decode_utf8_lossy().to_lowercase();
        for piece in decoded.split(SEPARATORS).filter(|piece| !piece.is_empty()) {
            split.extend(["/", piece]);
        }
        if has_escapes {
            unsplit.extend(["/", &decoded.replace(SEPARATORS, "%2f")]);
        }
    }
    if unsplit.is_empty() || unsplit == split { vec![split] } else { vec![split, unsplit] }
}

fn strip_parameters(path: &str) -> String {
    let names = path.split('/').filter_map(|segment| segment.split(';').next());
    names.filter(|name| !name.is_empty()).flat_map(|name| ["/", name]).collect()
}
