//! Builds ordered maps and sets with little code.

pub trait CollectByInsertion: Iterator + Sized {
    /// Like `collect`, which for a `BTreeMap` or a `BTreeSet` adds a copy of the standard sort to
    /// the wasm at each call site.
    fn collect_by_insertion<C: Default + Extend<Self::Item>>(self) -> C {
        let mut collection = C::default();
        collection.extend(self);
        collection
    }
}

impl<I: Iterator> CollectByInsertion for I {}
