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

/// Whether what a user typed is a name, as it is or as it is shown, in any case of letters.
pub(crate) fn is_same_name(typed: &str, name: &str) -> bool {
    let is_same = |name: &str| {
        let letters = |text: &'_ str| text.trim().to_lowercase();
        typed.eq_ignore_ascii_case(name) || letters(typed) == letters(name)
    };
    is_same(name) || is_same(&printable(name))
}

/// Makes `name` usable as one component of a path, in tracefs too.
pub(crate) fn path_component(name: &str) -> String {
    /// In bytes.
    const LONGEST: usize = 100;
    let keep = |c: char| {
        if c.is_ascii() {
            c.is_ascii_alphanumeric() || "._-+:@".contains(c)
        } else {
            !c.is_whitespace() && !steers_terminal(c)
        }
    };
    let mut safe: String = name.chars().map(|c| if keep(c) { c } else { '_' }).collect();
    safe.truncate(safe.floor_char_boundary(LONGEST));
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

    #[test]
    fn names_beyond_ascii_stay_apart() {
        assert_eq!(["数据库", "服务器\u{202e}"].map(path_component), ["数据库", "服务器_"]);
        assert_eq!(path_component(&"数".repeat(100)).len(), 99);
        assert!(is_same_name(" ÜBER\r", "über") && !is_same_name("uber", "über"));
        assert!(is_same_name("a\\x0ab", "a\nb"));
    }
}
