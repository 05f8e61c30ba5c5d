//! Wraps, cuts and indents text for a terminal.

use crate::base::text::printable;

/// The width that prose is wrapped to.
const PAGE_WIDTH: usize = 100;

/// `text`, cut to the width of a table's cell.
pub(in crate::cli) fn clipped(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        return text.into();
    }
    text.chars().take(width - 1).chain(['…']).collect()
}

/// As [`clipped`], for a name or a path, whose end tells it from others.
pub(in crate::cli) fn shortened(text: &str, width: usize) -> String {
    let (length, start) = (text.chars().count(), width / 3);
    if length <= width {
        return text.into();
    }
    let end = text.chars().skip(length - (width - start - 1));
    text.chars().take(start).chain(['…']).chain(end).collect()
}

pub(in crate::cli) fn indented(block: &impl std::fmt::Display) -> String {
    block.to_string().lines().map(|line| format!("  {line}\n")).collect()
}

/// `label` and then `text`, which may be a stranger's, wrapped and indented to start below itself.
pub(in crate::cli) fn paragraph(label: &str, text: impl ToString) -> String {
    let indent = label.chars().count();
    let (mut out, mut column) = (label.to_owned(), indent);
    // A flag stays with its value. No control character is left that could pass for the mark.
    for word in printable(&text.to_string()).replace(" -e ", " -e\0").split(' ') {
        let width = word.chars().count();
        if column > indent && column + 1 + width > PAGE_WIDTH {
            out += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            out.push(' ');
            column += 1;
        }
        out += &word.replace('\0', " ");
        column += width;
    }
    out + "\n"
}
