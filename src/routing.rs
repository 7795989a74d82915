//! Matches requests against routes such as `POST /products/{id}/images`.

mod methods;
mod path;
mod pattern;

pub use methods::{MethodSet, parse_method};
pub use path::NormalizedPath;
pub use pattern::{RoutePattern, RouteSet};

use crate::http::{Headers, Method};

/// A request as routes see it.
pub struct RouteTarget {
    method: MethodSet,
    /// The method, and each one that a method override names.
    pub effective_methods: MethodSet,
    path: NormalizedPath,
}

impl RouteTarget {
    pub fn new(method: &Method, path: NormalizedPath, query: &str, headers: &Headers) -> Self {
        let method = MethodSet::from_name(method.as_str());
        let effective_methods = method | MethodSet::from_overrides(query, headers);
        Self { method, effective_methods, path }
    }

    pub fn has_method_override(&self) -> bool {
        self.method != self.effective_methods
    }
}
