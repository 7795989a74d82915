//! A message's headers, and how they differ from those received.

use std::{
    any::Any,
    fmt::{Display, Write},
    rc::Rc,
};

/// Room for the headers that the gateway usually adds.
const APPENDED_BYTES: usize = 512;

/// Headers as `name:value` lines, which cross the WebAssembly boundary as one string.
///
/// The runtime sends a message by applying [`Headers::get_edits`] to its own copy of what it
/// received. A header that is not edited thus keeps its exact bytes, even if they are not UTF-8.
#[derive(Clone, Debug, Default)]
pub struct Headers {
    original: Option<Rc<dyn Any>>,
    /// The received lines, then the appended ones. Removed lines stay.
    text: String,
    received_length: usize,
    fields: Vec<Field>,
    /// The received names that were removed, one on each line.
    removed_names: String,
}

/// The offsets of one line in [`Headers::text`].
#[derive(Clone, Copy, Debug)]
struct Field {
    start: usize,
    colon: usize,
    end: usize,
}

/// What to do to `original`, or to empty headers.
pub struct HeaderEdits<'a> {
    pub original: Option<&'a dyn Any>,
    /// `name` to delete a header, then `name:value` to append one.
    pub lines: String,
}

impl Field {
    fn name(self, text: &str) -> &str {
        text.get(self.start..self.colon).unwrap_or_default()
    }

    fn value(self, text: &str) -> &str {
        text.get(self.colon + 1..self.end).unwrap_or_default()
    }
}

impl Headers {
    /// `lines` is the text of the runtime's own `original`.
    pub fn from_runtime(mut lines: String, original: Rc<dyn Any>) -> Self {
        lines.reserve(APPENDED_BYTES);
        Self { original: Some(original), received_length: lines.len(), ..Self::from_lines(lines) }
    }

    /// The inverse of [`Headers::to_lines`].
    pub fn from_lines(text: String) -> Self {
        let mut fields = Vec::with_capacity(24);
        let mut start = 0;
        for line in text.split_terminator('\n') {
            if let Some(colon) = line.find(':') {
                fields.push(Field { start, colon: start + colon, end: start + line.len() });
            }
            start += line.len() + 1;
        }
        Self { text, fields, ..Self::default() }
    }

    pub fn to_lines(&self) -> String {
        self.join_lines("", 0)
    }

    fn join_lines(&self, prefix: &str, from_offset: usize) -> String {
        let mut lines =
            String::with_capacity(prefix.len() + self.text.len() - from_offset + self.fields.len());
        lines.push_str(prefix);
        for field in self.fields.iter().filter(|field| field.start >= from_offset) {
            lines.push_str(self.text.get(field.start..field.end).unwrap_or_default());
            lines.push('\n');
        }
        lines
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fields.iter().map(|field| (field.name(&self.text), field.value(&self.text)))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_all(name).next()
    }

    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &str> {
        let fields = self.fields.iter().filter(move |field| {
            field.colon - field.start == name.len()
                && field.name(&self.text).eq_ignore_ascii_case(name)
        });
        fields.map(|field| field.value(&self.text))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The items of a comma-separated value.
    pub fn get_list(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get_all(name).flat_map(|value| value.split(',')).map(str::trim)
    }

    pub fn content_length(&self) -> Option<u64> {
        self.get("content-length")?.parse().ok()
    }

    pub fn has_media_type(&self, expected: &str) -> bool {
        let media_type = self.get("content-type").and_then(|value| value.split(';').next());
        media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(expected))
    }

    /// Adds a line beside any others of that name. `value` cannot start a line of its own.
    pub fn append(&mut self, name: &str, value: impl Display) {
        let start = self.text.len();
        self.text.push_str(name);
        let colon = self.text.len();
        let _ = write!(self.text, ":{value}");
        let appended = self.text.as_bytes().get(colon..).unwrap_or_default();
        if appended.iter().any(|byte| matches!(byte, b'\r' | b'\n' | 0)) {
            let sanitized = self.text.split_off(colon).replace(['\r', '\n', '\0'], " ");
            self.text.push_str(&sanitized);
        }
        self.fields.push(Field { start, colon, end: self.text.len() });
    }

    pub fn set(&mut self, name: &str, value: impl Display) {
        self.remove(&[name]);
        self.append(name, value);
    }

    pub fn remove(&mut self, names: &[&str]) {
        self.remove_if(|name| names.iter().any(|removed| name.eq_ignore_ascii_case(removed)));
    }

    pub fn remove_if(&mut self, should_remove: impl Fn(&str) -> bool) {
        self.fields.retain(|field| {
            let name = field.name(&self.text);
            let is_removed = should_remove(name);
            if is_removed && field.start < self.received_length {
                self.removed_names.extend([name, "\n"]);
            }
            !is_removed
        });
    }

    pub fn get_edits(&self) -> HeaderEdits<'_> {
        HeaderEdits {
            original: self.original.as_deref(),
            lines: self.join_lines(&self.removed_names, self.received_length),
        }
    }
}

/// Compares header names as CGI-style servers do, which read `_` as `-`.
pub fn is_same_header(first: &str, second: &str) -> bool {
    let normalize = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    first.len() == second.len() && first.bytes().map(normalize).eq(second.bytes().map(normalize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_name_only_what_changed() {
        let mut headers = Headers::from_runtime("a:1\nb:2\n".into(), Rc::new(()));
        headers.set("B", "3");
        headers.set("C", "removed again");
        headers.set("C", "x:y");
        assert_eq!(headers.to_lines(), "a:1\nB:3\nC:x:y\n");
        assert_eq!(headers.get_edits().lines, "b\nB:3\nC:x:y\n");
    }

    #[test]
    fn a_value_cannot_add_a_header() {
        let mut headers = Headers::default();
        headers.append("A", "1\r\nX-Gateway-Store: 9");
        assert_eq!(headers.to_lines(), "A:1  X-Gateway-Store: 9\n");
    }
}
