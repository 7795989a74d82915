//! The request that a key is bound to.

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::http::Headers;

/// RFC 2046 allows 70 characters. Longer boundaries are compared as they are.
const MAX_BOUNDARY_LENGTH: usize = 256;

/// The hashes of the request are SHA-256 in hexadecimal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub method: String,
    pub path: String,
    pub body_hash: String,
    /// The hash of a multipart body's parts, if the policy ignores its boundary.
    pub multipart_hash: Option<String>,
    /// Empty without a query. Always stored, so that `compare_query` can change while records live.
    pub query_hash: String,
    /// The caller's, if its identity has one. It is not part of [`Self::matches`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permissions_hash: Option<String>,
}

impl Fingerprint {
    pub fn hash_query(query: &str) -> String {
        if query.len() > 1 { hex::encode(Sha256::digest(query)) } else { String::new() }
    }

    /// Whether this caller may lack a permission that the first response needed.
    pub fn has_other_permissions(&self, first: &Self) -> bool {
        let hashes = self.permissions_hash.as_ref().zip(first.permissions_hash.as_ref());
        hashes.is_some_and(|(own, first)| own != first)
    }

    pub fn matches(&self, first: &Self, compares_query: bool) -> bool {
        let has_same_parts =
            self.multipart_hash.is_some() && self.multipart_hash == first.multipart_hash;
        self.method == first.method
            && self.path == first.path
            && (self.body_hash == first.body_hash || has_same_parts)
            && (!compares_query || self.query_hash == first.query_hash)
    }
}

/// Hashes a multipart body so that the result does not depend on its boundary.
///
/// The bytes between delimiters are hashed in sequence, and the delimiters' offsets separately, so
/// no two different lists of parts have the same input.
pub struct MultipartHasher {
    delimiter: Finder<'static>,
    /// The last bytes, which may be the start of a delimiter.
    pending: Vec<u8>,
    content: Sha256,
    content_length: u64,
    offsets: Sha256,
}

impl MultipartHasher {
    /// `None` unless the request is multipart, with a boundary.
    pub fn from_headers(headers: &Headers) -> Option<Self> {
        let mut parameters = headers.get("content-type")?.split(';').map(str::trim);
        if !parameters.next()?.get(..10)?.eq_ignore_ascii_case("multipart/") {
            return None;
        }
        let (_, value) = (parameters.filter_map(|parameter| parameter.split_once('=')))
            .find(|(name, _)| name.trim().eq_ignore_ascii_case("boundary"))?;
        let boundary = value.trim().trim_matches('"');
        (1..=MAX_BOUNDARY_LENGTH).contains(&boundary.len()).then(|| Self {
            delimiter: Finder::new(&format!("\r\n--{boundary}")).into_owned(),
            // The first delimiter needs no line break before it.
            pending: b"\r\n".to_vec(),
            content: Sha256::new(),
            content_length: 0,
            offsets: Sha256::new(),
        })
    }

    pub fn update(&mut self, chunk: &[u8]) {
        let mut bytes = std::mem::take(&mut self.pending);
        bytes.extend_from_slice(chunk);
        let delimiter_length = self.delimiter.needle().len();
        let mut rest = bytes.as_slice();
        while let Some(offset) = self.delimiter.find(rest) {
            let (content, delimiter_and_rest) = rest.split_at(offset);
            self.add_content(content);
            self.offsets.update(self.content_length.to_be_bytes());
            (_, rest) = delimiter_and_rest.split_at(delimiter_length);
        }
        let (content, pending) = rest.split_at(rest.len().saturating_sub(delimiter_length - 1));
        self.add_content(content);
        self.pending = pending.to_vec();
    }

    fn add_content(&mut self, content: &[u8]) {
        self.content.update(content);
        self.content_length += content.len() as u64;
    }

    pub fn finish(self) -> String {
        let content_hash = self.content.chain_update(&self.pending).finalize();
        hex::encode(self.offsets.chain_update(content_hash).finalize())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_form(boundary: &str, parts: &[&str], chunk_size: usize) -> String {
        let content_type = format!("content-type:multipart/form-data; boundary=\"{boundary}\"\n");
        let mut hasher = MultipartHasher::from_headers(&Headers::from_lines(content_type)).unwrap();
        let body: String = parts.iter().map(|part| format!("--{boundary}\r\n{part}\r\n")).collect();
        let body = format!("{body}--{boundary}--\r\n");
        body.as_bytes().chunks(chunk_size).for_each(|chunk| hasher.update(chunk));
        hasher.finish()
    }

    #[test]
    fn the_hash_depends_on_the_parts_but_not_on_the_boundary_or_the_chunks() {
        let expected = hash_form("a", &["one --a", "two"], 1000);
        for chunk_size in 1..30 {
            assert_eq!(hash_form("longer", &["one --a", "two"], chunk_size), expected);
        }
        assert_ne!(hash_form("a", &["one --a\r\ntwo"], 1000), expected);
        assert_ne!(hash_form("b", &["one --b", "two"], 1000), expected);
    }
}
