//! Keeps text from a file, a guest or a peer from being anything more than text.

use std::borrow::Cow;

/// Spells out control characters, newlines included, so that a terminal shows them.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(steers_terminal) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            c if !steers_terminal(c) => shown.push(c),
            '\0'..='\x7f' => shown.push_str(&format!("\\x{:02x}", c as u32)),
            c => shown.extend(c.escape_unicode()),
        }
    }
    Cow::Owned(shown)
}

/// Control characters, and the marks that reverse the direction of the text after them.
pub(crate) fn steers_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes `name` usable as one component of a path, in tracefs too.
pub(crate) fn path_component(name: &str) -> String {
    const LONGEST: usize = 100;
    let keep = |c: char| c.is_ascii_alphanumeric() || "._-+:@".contains(c);
    let safe: String = name.chars().take(LONGEST).map(|c| if keep(c) { c } else { '_' }).collect();
    if safe.bytes().all(|b| b == b'.') { format!("_{safe}") } else { safe }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}é"), "a\\x1b[2J\\x0a\\u{9b}é");
    }

    #[test]
    fn a_name_never_leaves_its_directory() {
        assert_eq!(path_component("../a b"), ".._a_b");
        assert_eq!(path_component(".."), "_..");
        assert_eq!(path_component(""), "_");
    }
}
