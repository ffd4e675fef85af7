//! An image's users and groups, read once on the host so that admission can resolve user names.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

const MAX_LINES: usize = 8192;
const MAX_GROUPS: usize = 64;
const MAX_TEXT_BYTES: usize = 1024;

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
    /// Lines that libc would skip are skipped.
    pub fn parse(passwd: &str, group: &str) -> Self {
        let mut accounts = Self::default();
        for fields in entries(passwd) {
            if let [name, _, uid, gid, _, home, ..] = fields[..]
                && let (Ok(uid), Ok(gid)) = (uid.parse(), gid.parse())
                && name.len().max(home.len()) <= MAX_TEXT_BYTES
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
        let mut memberships = BTreeMap::<&str, BTreeSet<u32>>::new();
        for fields in entries(group) {
            if let [name, _, gid, members] = fields[..]
                && let Ok(gid) = gid.parse()
            {
                accounts.groups.entry(name.into()).or_insert(gid);
                for member in members.split(',') {
                    memberships.entry(member).or_default().insert(gid);
                }
            }
        }
        for user in &mut accounts.users {
            let groups = memberships.get(user.name.as_str()).into_iter().flatten();
            user.groups = groups.copied().filter(|gid| *gid != u32::MAX).take(MAX_GROUPS).collect();
        }
        accounts
    }

    pub fn with_uid(&self, uid: u32) -> Option<&Account> {
        self.users.iter().find(|account| account.uid == uid)
    }

    /// Resolves `USER` or `USER:GROUP`, each a name or a number. Numbers and `root` need no entry in the image.
    pub fn resolve(&self, spec: &str) -> Option<Account> {
        // The kernel takes `u32::MAX` to mean "unchanged", which would leave the process as root.
        let number = |text: &str| text.parse::<u32>().ok().filter(|id| *id != u32::MAX);
        let (user, group) = spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let unlisted = |uid: u32| {
            let (name, home) = if uid == 0 { ("root".into(), "/root") } else { (uid.to_string(), "/tmp") };
            Account { name, uid, gid: uid, groups: vec![], home: home.into() }
        };
        let mut account = match (number(user), self.users.iter().find(|account| account.name == user)) {
            (Some(uid), _) => self.with_uid(uid).cloned().unwrap_or_else(|| unlisted(uid)),
            (None, Some(account)) => account.clone(),
            (None, None) => (user == "root").then(|| unlisted(0))?,
        };
        if let Some(group) = group {
            account.gid = number(group)
                .or_else(|| self.groups.get(group).copied())
                .or((group == "root").then_some(0))?;
            account.groups.clear();
        }
        (account.uid != u32::MAX && account.gid != u32::MAX).then_some(account)
    }
}

fn entries(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().filter(|line| !line.contains('\0')).take(MAX_LINES).map(|line| line.split(':').collect())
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
        assert_eq!(ids("root:root"), Some((0, 0, vec![])));
        for unknown in ["bob", "ann:nobody", "", "-1", "4294967295", "ann:4294967295", "keep"] {
            assert_eq!(ids(unknown), None, "{unknown}");
        }
    }
}
