//! A container's view of the file system: the machine's own, with the pod's `/tmp` and volumes on top.
//!
//! It keeps pods from tripping over each other, and is no protection from them. The root is a tmpfs
//! into which the machine's top folders are mounted, so a new mount point leaves no trace outside.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{chdir, chroot, getegid, geteuid};

/// Where a container finds these two, wherever the state folder lies and whatever is mounted over it.
pub const SCRATCH: &str = "/.tiphys/pod";
pub const ARTIFACTS: &str = "/.tiphys/artifacts";
const STAGING: &str = "/.tiphys/staging";
const NONE: Option<&str> = None;

pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

pub struct Layout<'a> {
    pub scratch: &'a Path,
    pub artifacts: Option<&'a PathBuf>,
    pub mounts: Vec<Mount>,
    /// Paths that must be free, and whose new contents must stay the container's own.
    pub inputs: Vec<PathBuf>,
    /// Made if it is missing.
    pub working: Option<&'a Path>,
}

/// Whether [`enter`] will work, in a user namespace if need be. The process must have one thread.
pub fn gain_rights() -> bool {
    let (user, group) = (geteuid(), getegid());
    let as_user = || -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
        own_mounts()
    };
    own_mounts().or_else(|_| as_user()).is_ok()
}

/// From here on, what this thread mounts is seen only by itself and by what it starts.
fn own_mounts() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?)
}

pub fn enter(layout: &Layout) -> io::Result<()> {
    own_mounts()?;
    let root = layout.scratch.join("root");
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let staged = |index: usize| Path::new(STAGING).join(index.to_string());
    mirror(Path::new("/"), &root, &["tmp", ".tiphys"])?;
    bind(&layout.scratch.join("tmp"), &root.join("tmp"))?;
    for folder in tools_in_tmp() {
        bind(&folder, &inside(&folder))?;
    }
    bind(layout.scratch, &inside(SCRATCH.as_ref()))?;
    if let Some(artifacts) = layout.artifacts {
        bind(artifacts, &inside(ARTIFACTS.as_ref()))?;
    }
    for (index, volume) in layout.mounts.iter().enumerate() {
        bind(&volume.source, &inside(&staged(index)))?;
    }
    chdir(&root)?;
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE)?;
    chroot(".")?;
    mount(NONE, "/", NONE, MsFlags::MS_PRIVATE, NONE)?;

    // Only now do absolute links in a target's path lead where the container will follow them.
    let mut view = View { ours: vec!["/tmp".into()], mirrors: vec![fs::metadata("/")?.dev()] };
    for (index, volume) in layout.mounts.iter().enumerate() {
        if !volume.target.exists() {
            view.claim(&volume.target)?;
        }
        bind(&staged(index), &volume.target)?;
        if volume.read_only {
            make_read_only(&volume.target)?;
        }
        view.ours.push(fs::canonicalize(&volume.target)?);
    }
    for input in &layout.inputs {
        view.hide(input)?;
    }
    if let Some(folder) = layout.working.filter(|folder| !folder.exists()) {
        view.claim(folder)?;
        fs::create_dir_all(folder).map_err(blame(folder))?;
    }
    Ok(())
}

/// Where new files do not land on the machine's own folders.
struct View {
    ours: Vec<PathBuf>,
    /// The devices of the tmpfs mirrors.
    mirrors: Vec<u64>,
}

impl View {
    /// Hides what the machine has at `path`, as the mount of an input does in a real pod.
    fn hide(&mut self, path: &Path) -> io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        self.claim(parent)?;
        let in_mirror = fs::metadata(parent).is_ok_and(|parent| self.mirrors.contains(&parent.dev()));
        if !in_mirror
            || path.symlink_metadata().is_err()
            || self.ours.iter().any(|ours| ours.starts_with(path))
        {
            return Ok(());
        }
        // A link is no mount. What is removed is only the mirror's empty stand-in, or its copy of the link.
        let _ = umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        fs::remove_dir(path).or_else(|_| fs::remove_file(path)).map_err(blame(path))
    }

    /// Makes it safe to create `path` or files in it, by mirroring the nearest folder that exists.
    fn claim(&mut self, path: &Path) -> io::Result<()> {
        let existing = path.ancestors().find_map(|folder| fs::canonicalize(folder).ok()).unwrap_or_default();
        if self.ours.iter().any(|ours| existing.starts_with(ours))
            || self.mirrors.contains(&fs::metadata(&existing)?.dev())
        {
            return Ok(());
        }
        let copy = Path::new(STAGING).join("mirror");
        mirror(&existing, &copy, &[])?;
        mount(Some(&copy), &existing, NONE, MsFlags::MS_MOVE, NONE).map_err(blame(&existing))?;
        self.mirrors.push(fs::metadata(&existing)?.dev());
        Ok(())
    }
}

/// Mounts a tmpfs at `copy` that shows all that `folder` holds.
fn mirror(folder: &Path, copy: &Path, except: &[&str]) -> io::Result<()> {
    fs::create_dir_all(copy).map_err(blame(copy))?;
    mount(Some("tmpfs"), copy, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).map_err(blame(copy))?;
    // Or it would be mounted again inside itself, with the folder that it lies in.
    mount(NONE, copy, NONE, MsFlags::MS_UNBINDABLE, NONE)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let target = copy.join(entry.file_name());
        if except.iter().any(|name| entry.file_name() == *name) {
            continue;
        } else if entry.file_type()?.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else {
            // What we cannot mount, such as a dead network folder, the step could not have used.
            let _ = bind(&entry.path(), &target);
        }
    }
    Ok(())
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target).map_err(blame(target))?;
    } else if !target.exists() {
        crate::files::making_folders(target, || File::create(target)).map_err(blame(target))?;
    }
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE).map_err(blame(target))
}

fn make_read_only(target: &Path) -> io::Result<()> {
    // In a user namespace a remount must keep these.
    const LOCKED: [(FsFlags, MsFlags); 3] = [
        (FsFlags::ST_NOSUID, MsFlags::MS_NOSUID),
        (FsFlags::ST_NODEV, MsFlags::MS_NODEV),
        (FsFlags::ST_NOEXEC, MsFlags::MS_NOEXEC),
    ];
    let present = statvfs(target)?.flags();
    let kept: MsFlags =
        LOCKED.into_iter().filter(|(flag, _)| present.contains(*flag)).map(|(_, f)| f).collect();
    let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | kept;
    mount(NONE, target, NONE, flags, NONE).map_err(blame(target))
}

/// The folders in the machine's `/tmp` that `PATH` leads into, such as a virtual environment.
fn tools_in_tmp() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let top =
        |folder: PathBuf| Some(Path::new("/tmp").join(folder.strip_prefix("/tmp").ok()?.iter().next()?));
    std::env::split_paths(&path).filter_map(top).filter(|folder| folder.is_dir()).collect()
}

fn blame<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |cause| io::Error::other(format!("{}: {}", path.display(), cause.into()))
}
