//! Route patterns, and sets of them.

use std::rc::Rc;

use super::{MethodSet, NormalizedPath, RouteTarget, parse_method};

/// A method and a path, such as `POST /products/{id}/images`.
#[derive(Clone, Debug)]
pub struct RoutePattern {
    /// As the operator wrote it.
    pub text: Rc<str>,
    methods: MethodSet,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    Literal(String),
    /// `{name}`
    Parameter(String),
    /// `**`: zero or more segments.
    Rest,
}

impl RoutePattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_trimmed(text.trim()).map_err(|problem| format!("{text:?} {problem}"))
    }

    fn parse_trimmed(text: &str) -> Result<Self, String> {
        let (names, path) = text.split_at(text.find('/').unwrap_or(0));
        if !names.ends_with(char::is_whitespace) {
            return Err("must be a method and a path, like \"POST /orders/{id}\"".into());
        }
        let mut methods = MethodSet::default();
        for name in names.split([',', ' ', '\t']).filter(|name| !name.is_empty()) {
            let named_methods = match name.to_ascii_uppercase().as_str() {
                "ANY" => MethodSet::ANY,
                "WRITE" => MethodSet::WRITE,
                _ => match parse_method(name) {
                    Ok(method) => MethodSet::from_name(method.as_str()),
                    Err(problem) => return Err(format!("is invalid: {problem}, WRITE, ANY")),
                },
            };
            methods = methods | named_methods;
        }
        Ok(Self { text: text.into(), methods, segments: parse_segments(path)? })
    }

    /// Makes a route of GET match HEAD too.
    pub fn add_implied_head(&mut self) {
        self.methods = self.methods.with_implied_head();
    }

    /// For a route that restricts: matches each method and path that the origin may route it as.
    pub fn matches(&self, target: &RouteTarget) -> bool {
        self.find_matching_path(target).is_some()
    }

    /// For a route that relaxes: ignores `;parameters` and format suffixes, and must list
    /// each method that an override names.
    pub fn matches_literally(&self, target: &RouteTarget) -> bool {
        self.methods.contains(target.effective_methods)
            && target.path.literal_variants().iter().any(|path| self.matches_path(path))
    }

    fn find_matching_path<'a>(&self, target: &'a RouteTarget) -> Option<&'a String> {
        if !self.methods.intersects(target.effective_methods) {
            return None;
        }
        target.path.all_variants().iter().find(|path| self.matches_path(path))
    }

    fn matches_path(&self, path: &str) -> bool {
        let mut actual_segments = path.split('/').skip(1);
        for segment in &self.segments {
            match (segment, actual_segments.next()) {
                (Segment::Rest, _) => return true,
                (Segment::Parameter(_), Some(_)) => {}
                (Segment::Literal(expected), Some(actual)) if expected == actual => {}
                _ => return false,
            }
        }
        actual_segments.next().is_none()
    }

    pub fn find_parameter_index(&self, name: &str) -> Option<usize> {
        self.segments.iter().position(
            |segment| matches!(segment, Segment::Parameter(own) if own.eq_ignore_ascii_case(name)),
        )
    }

    /// The normalized value of `{name}` in `target`.
    pub fn get_parameter<'a>(&self, target: &'a RouteTarget, name: &str) -> Option<&'a str> {
        self.find_matching_path(target)?.split('/').nth(self.find_parameter_index(name)? + 1)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.methods.intersects(other.methods) && segments_overlap(&self.segments, &other.segments)
    }

    /// Whether some path under `prefix` matches.
    pub fn is_reachable_under(&self, prefix: &str) -> bool {
        let mut segments = parse_segments(prefix).unwrap_or_default();
        if !segments.is_empty() {
            segments.push(Segment::Parameter(String::new()));
        }
        segments.push(Segment::Rest);
        segments_overlap(&self.segments, &segments)
    }
}

fn parse_segments(path: &str) -> Result<Vec<Segment>, &'static str> {
    let normalized = NormalizedPath::parse(path).ok_or("cannot have a . or .. segment")?;
    let path = normalized.literal_variants().first().map_or("", String::as_str);
    let mut texts = path.split('/').skip(1).peekable();
    let mut segments = Vec::new();
    while let Some(text) = texts.next() {
        let parameter = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        let segment = if text == "**" && texts.peek().is_none() {
            Segment::Rest
        } else if let Some(name) = parameter.filter(|name| !name.contains('*')) {
            Segment::Parameter(name.to_owned())
        } else if text.contains(['*', '{', '}', '<', '>', '[', ']']) || text.starts_with(':') {
            return Err(
                "has an unknown wildcard; write {name} for one whole segment, or end with \
                        /** for a path and all under it",
            );
        } else if text.contains(['?', '#', ' ']) {
            return Err("must be one path, without a query");
        } else {
            Segment::Literal(text.to_owned())
        };
        segments.push(segment);
    }
    Ok(segments)
}

fn segments_overlap(first: &[Segment], second: &[Segment]) -> bool {
    match (first, second) {
        ([Segment::Rest], _) | (_, [Segment::Rest]) | ([], []) => true,
        ([Segment::Literal(one), ..], [Segment::Literal(other), ..]) if one != other => false,
        ([_, first_rest @ ..], [_, second_rest @ ..]) => segments_overlap(first_rest, second_rest),
        _ => false,
    }
}

/// The requests to which a setting applies.
#[derive(Clone, Debug)]
pub enum RouteSet {
    All,
    Listed(Vec<RoutePattern>),
}

impl Default for RouteSet {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

impl RouteSet {
    pub fn patterns(&self) -> &[RoutePattern] {
        match self {
            Self::All => &[],
            Self::Listed(patterns) => patterns,
        }
    }

    pub fn find(&self, target: &RouteTarget) -> Option<&RoutePattern> {
        self.patterns().iter().find(|pattern| pattern.matches(target))
    }

    /// See [`RoutePattern::matches`].
    pub fn matches(&self, target: &RouteTarget) -> bool {
        matches!(self, Self::All) || self.find(target).is_some()
    }

    /// See [`RoutePattern::matches_literally`].
    pub fn matches_literally(&self, target: &RouteTarget) -> bool {
        matches!(self, Self::All)
            || self.patterns().iter().any(|pattern| pattern.matches_literally(target))
    }
}
