//! An image's users and groups, read once on the host so that admission knows who a name is.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use serde::{Deserialize, Serialize};

use crate::error::{Doing, unless_missing};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Accounts {
    users: Vec<Account>,
    groups: BTreeMap<String, u32>,
}

impl Accounts {
    pub(crate) fn read(tree: &Path) -> io::Result<Self> {
        let root = File::open(tree).at("open", tree)?;
        let read = |name: &str| -> io::Result<String> {
            // The image's links resolve inside the image.
            let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
            let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
            let mut bytes = Vec::new();
            if let Some(file) = unless_missing(openat2(&root, name, how).at("open", &tree.join(name)))? {
                File::from(file).take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            }
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Self::parse(&read("etc/passwd")?, &read("etc/group")?))
    }

    /// Lines that libc would skip are skipped.
    pub fn parse(passwd: &str, group: &str) -> Self {
        let mut accounts = Self::default();
        for fields in passwd.lines().map(|line| line.split(':').collect::<Vec<_>>()) {
            if let [name, _, uid, gid, _, home, ..] = fields[..]
                && let (Ok(uid), Ok(gid)) = (uid.parse(), gid.parse())
            {
                accounts.users.push(Account {
                    name: name.into(),
                    uid,
                    gid,
                    groups: vec![],
                    home: home.into(),
                });
            }
        }
        for fields in group.lines().map(|line| line.split(':').collect::<Vec<_>>()) {
            if let [name, _, gid, members] = fields[..]
                && let Ok(gid) = gid.parse()
            {
                accounts.groups.entry(name.into()).or_insert(gid);
                let is_member = |user: &&mut Account| members.split(',').any(|member| member == user.name);
                accounts.users.iter_mut().filter(is_member).for_each(|user| user.groups.push(gid));
            }
        }
        accounts
    }

    /// Resolves `USER` or `USER:GROUP`, each a name or a number. A number needs no entry in the image.
    pub fn resolve(&self, spec: &str) -> Option<Account> {
        // The highest id tells the kernel to leave an id as it is, which would leave root.
        let number = |text: &str| text.parse::<u32>().ok().filter(|id| *id != u32::MAX);
        let (user, group) = spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let mut account = match number(user) {
            Some(uid) => self.users.iter().find(|account| account.uid == uid).cloned().unwrap_or_else(|| {
                Account { name: uid.to_string(), uid, gid: uid, groups: vec![], home: "/tmp".into() }
            }),
            None => self.users.iter().find(|account| account.name == user)?.clone(),
        };
        if let Some(group) = group {
            account.gid = number(group).or_else(|| self.groups.get(group).copied())?;
            account.groups.clear();
        }
        (account.uid != u32::MAX && account.gid != u32::MAX).then_some(account)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_names_numbers_and_groups() {
        let passwd = "broken\nann:x:1000:100::/home/ann:/bin/sh\nkeep:x:4294967295:1::/:/bin/sh\n";
        let accounts = Accounts::parse(passwd, "video:x:44:bob,ann\nstaff:x:50:\n");
        let ids = |spec| accounts.resolve(spec).map(|found| (found.uid, found.gid, found.groups));
        assert_eq!(ids("ann"), Some((1000, 100, vec![44])));
        assert_eq!(ids("1000"), ids("ann"));
        assert_eq!(ids("ann:staff"), Some((1000, 50, vec![])));
        assert_eq!(ids("7:8"), Some((7, 8, vec![])));
        for unknown in ["bob", "ann:nobody", "", "-1", "4294967295", "ann:4294967295", "keep"] {
            assert_eq!(ids(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn a_link_in_the_image_cannot_reach_the_hosts_passwd() {
        let (tree, host) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(host.path().join("passwd"), "secret:x:5:5::/:/bin/sh\n").unwrap();
        std::os::unix::fs::symlink(host.path(), tree.path().join("etc")).unwrap();
        assert_eq!(Accounts::read(tree.path()).unwrap().resolve("secret"), None);
    }
}
