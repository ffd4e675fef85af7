//! Gives the user who runs in place of an image's root an account, a home and a working folder.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use embercell_protocol::message::{Credentials, NewUser};

use crate::etc;

const SHARED: u32 = 0o1777;

pub fn add_user(NewUser { name, user, home, folders }: &NewUser) -> Result<()> {
    let Credentials { uid, gid, .. } = user;
    add_entry("/etc/passwd", *uid, &format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"))?;
    add_entry("/etc/group", *gid, &format!("{name}:x:{gid}:"))?;
    for folder in folders {
        if let Some(real) = make(Path::new(folder)) {
            give_to(&real, user).with_context(|| format!("cannot give {folder} to {name}"))?;
        }
    }
    Ok(())
}

fn add_entry(path: &str, id: u32, entry: &str) -> Result<()> {
    let mut text = if etc::is_image_file(path) { fs::read(path)? } else { Vec::new() };
    let id = id.to_string();
    let has_id = |line: &[u8]| line.split(|byte| *byte == b':').nth(2) == Some(id.as_bytes());
    if text.split(|byte| *byte == b'\n').any(has_id) {
        return Ok(());
    }
    text.extend(text.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
    text.extend(format!("{entry}\n").bytes());
    etc::replace(path, text).with_context(|| format!("cannot write {path}"))
}

/// Returns `None` if the image has something else at that path. The command then gets that error itself.
fn make(folder: &Path) -> Option<PathBuf> {
    if !folder.exists() {
        fs::create_dir(make(folder.parent()?)?.join(folder.file_name()?)).ok()?;
    }
    etc::within_image(folder).filter(|real| real.is_dir())
}

/// What is in the folder keeps its owner: to change that, the overlay would copy every file.
fn give_to(folder: &Path, user: &Credentials) -> io::Result<()> {
    let add_mode = |path: &Path, bits: u32| match path.metadata()?.mode() {
        mode if mode & bits == bits => Ok(()),
        mode => fs::set_permissions(path, Permissions::from_mode(mode | bits)),
    };
    if folder.parent().is_some() && folder.metadata()?.mode() & SHARED != SHARED {
        chown(folder, Some(user.uid), Some(user.gid))?;
        add_mode(folder, 0o700)?;
    }
    // The user must be able to reach it. For example, only root can enter the parent of /root/app.
    folder.ancestors().skip(1).try_for_each(|parent| add_mode(parent, 0o001))
}
