//! Puts a long list of functions back quickly.
//!
//! For each name that it is given, the kernel looks up the symbols of all its functions. A function's
//! line number in `available_filter_functions` selects it at once.

use std::collections::BTreeSet;
use std::path::Path;

use super::instance::put;
use super::settings::setting_at;
use super::{Control, read_file};

/// Reading all functions takes as long as looking up a few.
const FEW: usize = 3;

/// Makes a function filter hold these `names`, one to a line. Returns false if the caller has to: as
/// for any other file, for a short list, or if the kernel counts its functions otherwise.
pub(super) fn restore_by_number(file: &Path, names: &str) -> bool {
    let is_filter =
        file.ends_with(Control::FUNCTIONS) || file.ends_with(Control::SKIPPED_FUNCTIONS);
    if !is_filter || names.lines().count() <= FEW {
        return false;
    }
    let wanted: BTreeSet<_> = names.lines().collect();
    let mut lists = file.ancestors().map(|directory| directory.join(Control::ALL_FUNCTIONS));
    let Some(Ok(all)) = lists.find(|list| list.exists()).map(|list| read_file(&list)) else {
        return false;
    };
    let all = String::from_utf8_lossy(&all);
    let is_wanted = |line: &str| line.split(' ').next().is_some_and(|name| wanted.contains(name));
    let found = (1..).zip(all.lines()).filter(|(_, line)| is_wanted(line));
    let numbers: String = found.map(|(number, _): (u32, _)| format!("{number}\n")).collect();
    put(file, &numbers, false).is_ok()
        && setting_at(file).is_ok_and(|now| wanted == now.lines().collect())
}
