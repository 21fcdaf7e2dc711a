//! Work on trees of files. Nothing here follows a link, since an archive may point one anywhere.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use walkdir::WalkDir;

pub fn set_mode(root: &Path, mode: u32, recurse: bool) -> io::Result<()> {
    let tree = WalkDir::new(root).follow_root_links(false).max_depth(if recurse { usize::MAX } else { 0 });
    for entry in tree.contents_first(true) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

/// Moves a file or a tree, across file systems too. A directory that exists is added to.
pub fn move_to(source: &Path, target: &Path) -> io::Result<()> {
    if let Some(parent) = target.parent() {
        fs::create_dir_all(parent)?;
    }
    if fs::rename(source, target).is_ok() {
        return Ok(());
    }
    let found = source.symlink_metadata()?;
    if target.symlink_metadata().is_ok_and(|old| !old.is_dir()) {
        fs::remove_file(target)?;
    }
    if found.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
        return fs::remove_file(source);
    }
    if !found.is_dir() {
        fs::copy(source, target)?;
        return fs::remove_file(source);
    }

    let is_new = !target.exists();
    fs::create_dir_all(target)?;
    fs::set_permissions(source, Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(source)?.collect::<io::Result<Vec<_>>>()? {
        move_to(&entry.path(), &target.join(entry.file_name()))?;
    }
    if is_new {
        fs::set_permissions(target, found.permissions())?;
    }
    fs::remove_dir(source)
}
