//! Argo's archives: a gzipped tar or a zip, whose one top entry is named like the artifact's path.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde_json::Value;
use tiphys_model::Artifact;
use walkdir::WalkDir;
use zip::write::SimpleFileOptions;

#[derive(Clone, Copy)]
pub enum Format {
    /// A tar when it is written. When it is read, a tar if it looks like one.
    Unstated,
    Tar(Compression),
    Zip,
    None,
}

impl Format {
    pub fn of(artifact: &Artifact) -> Self {
        let archive = artifact.fields.get("archive").unwrap_or(&Value::Null);
        if archive["none"].is_object() {
            Self::None
        } else if archive["zip"].is_object() {
            Self::Zip
        } else if archive["tar"].is_object() {
            let level = archive["tar"]["compressionLevel"].as_u64();
            Self::Tar(level.map_or_else(Compression::default, |level| Compression::new(level.min(9) as u32)))
        } else {
            Self::Unstated
        }
    }
}

pub fn pack(format: Format, source: &Path, into: &File) -> Result<()> {
    let name = Path::new(source.file_name().unwrap_or("artifact".as_ref()));
    let source = source.canonicalize()?;
    let level = match format {
        Format::Zip => return pack_zip(&source, name, into),
        Format::Tar(level) => level,
        Format::Unstated | Format::None => Compression::default(),
    };
    let mut tar = tar::Builder::new(GzEncoder::new(BufWriter::new(into), level));
    tar.follow_symlinks(false);
    // Argo's reader skips sparse entries.
    tar.sparse(false);
    if source.is_dir() {
        tar.append_dir_all(name, &source)
    } else {
        tar.append_path_with_name(&source, name)
    }?;
    Ok(tar.into_inner()?.finish()?.flush()?)
}

fn pack_zip(source: &Path, name: &Path, into: &File) -> Result<()> {
    let mut zip = zip::ZipWriter::new(BufWriter::new(into));
    for entry in WalkDir::new(source).sort_by_file_name() {
        let entry = entry?;
        let inner: PathBuf =
            name.components().chain(entry.path().strip_prefix(source)?.components()).collect();
        let inner = inner.to_str().with_context(|| format!("{} is not a UTF-8 name", inner.display()))?;
        let found = entry.metadata()?;
        let options = SimpleFileOptions::default().unix_permissions(found.permissions().mode());
        if found.is_dir() {
            zip.add_directory(inner, options)?;
        } else if found.is_symlink() {
            zip.add_symlink(inner, fs::read_link(entry.path())?.to_string_lossy(), options)?;
        } else if found.is_file() {
            zip.start_file(inner, options.large_file(found.len() >= u64::from(u32::MAX / 2)))?;
            io::copy(&mut File::open(entry.path())?, &mut zip)?;
        }
    }
    Ok(zip.finish()?.flush()?)
}

/// Returns the artifact's content: `download` itself, or what was unpacked under `into`.
pub fn unpack(format: Format, download: PathBuf, into: &Path) -> Result<PathBuf> {
    match format {
        _ if download.is_dir() => return Ok(download),
        Format::None => return Ok(download),
        Format::Unstated if !is_tarball(&download)? => return Ok(download),
        Format::Unstated | Format::Tar(_) => untar(&download, into).context("unpacking the tar")?,
        Format::Zip => {
            fs::create_dir(into)?;
            let archive = zip::ZipArchive::new(BufReader::new(File::open(&download)?));
            archive.and_then(|mut archive| archive.extract(into)).context("unpacking the zip")?;
        }
    }
    match fs::read_dir(into)?.collect::<io::Result<Vec<_>>>()?.as_slice() {
        [only] => Ok(only.path()),
        _ => Ok(into.to_owned()),
    }
}

fn open_tar(path: &Path) -> io::Result<tar::Archive<impl io::Read + use<>>> {
    Ok(tar::Archive::new(MultiGzDecoder::new(File::open(path)?)))
}

fn is_tarball(path: &Path) -> io::Result<bool> {
    Ok(open_tar(path)?.entries()?.next().is_some_and(|entry| entry.is_ok()))
}

fn untar(path: &Path, into: &Path) -> Result<()> {
    fs::create_dir(into)?;
    let mut archive = open_tar(path)?;
    let mut directories = Vec::new();
    // `unpack_in` refuses `..`, and any path that a link has led outside.
    let extract = |mut entry: tar::Entry<_>| {
        ensure!(entry.unpack_in(into)?, "the entry {:?} leads out of the archive", entry.path()?);
        Ok(())
    };
    for entry in archive.entries()? {
        let entry = entry?;
        if entry.header().entry_type().is_dir() {
            // Last, since one that is read-only could not be filled.
            directories.push(entry);
        } else {
            extract(entry)?;
        }
    }
    directories.into_iter().rev().try_for_each(extract)
}
