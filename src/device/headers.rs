//! The hand-written kernels, embedded so that a built program needs no files beside it.

/// The name and text of a file of `kernels/`.
pub(super) type Header = (&'static str, &'static str);

pub(super) const HEADERS: &[Header] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

/// The files that `source` includes, directly or not.
pub(super) fn included_by(source: &str) -> Vec<Header> {
    let mut found: Vec<Header> = Vec::new();
    let mut unread = vec![source];
    while let Some(text) = unread.pop() {
        let names = text
            .lines()
            .filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
        for header in names.filter_map(|name| HEADERS.iter().find(|header| header.0 == name)) {
            if found.iter().all(|other| other.0 != header.0) {
                found.push(*header);
                unread.push(header.1);
            }
        }
    }
    found
}
