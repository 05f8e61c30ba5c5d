//! PLACEHOLDER

use super::table::Table;
use crate::cargo::Programs;

pub(super) fn run(_: &Programs, _: &mut Table) -> anyhow::Result<()> {
    anyhow::bail!("PLACEHOLDER")
}
