//! The JSON that commands print. `docs/json.md` lists it.

use serde::Serialize;

use super::text::steers_terminal;

/// The `version` of every object that is printed. Fields may be added without a new one.
pub(crate) const VERSION: u32 = 1;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    object: &'a T,
}

/// An object with its version, indented.
pub(crate) fn document(object: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(&Versioned { version: VERSION, object }).map(|text| tame(&text))
}

/// An object with its version, on one line.
pub(crate) fn line(object: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string(&Versioned { version: VERSION, object }).map(|text| tame(&text))
}

/// What JSON calls a variant of an enum.
pub(crate) fn name_of(variant: &impl Serialize) -> String {
    serde_json::to_value(variant).unwrap_or_default().as_str().unwrap_or_default().into()
}

/// Escapes what JSON allows in a string and a terminal would obey. The only newlines that are left
/// in `json` are those between its values.
fn tame(json: &str) -> String {
    let mut tamed = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && steers_terminal(c) {
            tamed += &format!("\\u{:04x}", u32::from(c));
        } else {
            tamed.push(c);
        }
    }
    tamed
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_document_has_a_version_and_cannot_steer_a_terminal() {
        let name = "a\x1b\n\x7f\u{9b}2J\u{202e}";
        let text = document(&json!({ "comm": name })).unwrap();
        assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')), "{text}");
        let read: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(read, json!({ "version": 1, "comm": name }));
    }
}
