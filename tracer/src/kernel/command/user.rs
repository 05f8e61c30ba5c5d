//! The user of `--user`.

use std::ffi::{CString, OsString};
use std::io;

use anyhow::{Context, Result};
use nix::unistd;
use rustix::process::{Gid, Uid};

pub(super) struct UserAccount {
    pub(super) name: OsString,
    pub(super) home: OsString,
    id: Uid,
    group: Gid,
    groups: Vec<Gid>,
}

impl UserAccount {
    /// By name, or else by number.
    pub(super) fn find(wanted: &str) -> Result<Self> {
        let by_number = || unistd::User::from_uid(wanted.parse::<u32>().ok()?.into()).ok()?;
        let entry = unistd::User::from_name(wanted).ok().flatten().or_else(by_number);
        let entry = entry.with_context(|| format!("--user {wanted}: there is no such user"))?;
        let groups = unistd::getgrouplist(&CString::new(entry.name.as_str())?, entry.gid)
            .with_context(|| format!("--user {wanted}: cannot list the user's groups"))?;
        Ok(Self {
            name: entry.name.into(),
            home: entry.dir.into(),
            id: Uid::from_raw(entry.uid.as_raw()),
            group: Gid::from_raw(entry.gid.as_raw()),
            groups: groups.iter().map(|group| Gid::from_raw(group.as_raw())).collect(),
        })
    }

    /// Makes the calling thread this user's, so it is for a process of one thread.
    pub(super) fn assume(&self) -> io::Result<()> {
        rustix::thread::set_thread_groups(&self.groups)?;
        rustix::thread::set_thread_gid(self.group)?;
        Ok(rustix::thread::set_thread_uid(self.id)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number() {
        for wanted in ["root", "0"] {
            let user = UserAccount::find(wanted).unwrap();
            assert_eq!((user.name, user.id), ("root".into(), Uid::ROOT));
            assert!(user.groups.contains(&user.group));
        }
    }
}
