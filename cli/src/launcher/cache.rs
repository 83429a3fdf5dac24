//! A cache for the embedded libraries, in a directory that only the current user can modify.

use std::ffi::CString;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, mem};

use anyhow::{Context, bail, ensure};

/// Returns the cache directories in order of preference. A service or a container often has no home
/// directory.
pub fn list_candidate_directories() -> Vec<PathBuf> {
    let get_path =
        |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = get_path("XDG_CACHE_HOME").or_else(|| Some(get_path("HOME")?.join(".cache")));
    let user_directories =
        [cache, get_path("XDG_RUNTIME_DIR")].into_iter().flatten().map(|base| base.join("aqlhook"));
    user_directories
        .chain([env::temp_dir().join(format!("aqlhook-{}", get_effective_ids().0))])
        .collect()
}

/// Stores `bytes` as `version/name` in the first usable directory, and returns the file's path.
pub fn store_file(
    directories: &[PathBuf],
    version: &str,
    name: &str,
    bytes: &[u8],
) -> anyhow::Result<PathBuf> {
    let mut causes = String::new();
    for directory in directories {
        match store_file_in(directory, version, name, bytes) {
            Ok(path) => return Ok(path),
            Err(cause) => causes += &format!("; {directory:?}: {cause:#}"),
        }
    }
    bail!(
        "found no usable cache directory for {name}; set XDG_CACHE_HOME to a directory that you own{causes}"
    )
}

fn store_file_in(
    directory: &Path,
    version: &str,
    name: &str,
    bytes: &[u8],
) -> anyhow::Result<PathBuf> {
    let create = |directory: &Path| DirBuilder::new().recursive(true).mode(0o700).create(directory);
    create(directory)?;
    ensure!(
        directory.symlink_metadata()?.uid() == get_effective_ids().0,
        "the directory belongs to another user"
    );
    let directory = directory.canonicalize()?;
    check_directory(&directory)?;
    let directory = directory.join(version);
    create(&directory)?;
    let path = directory.join(name);
    if !has_contents(&path, bytes).unwrap_or(false) {
        // The rename is atomic, so a concurrent run never loads a partial file.
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.write_all(bytes)?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// Compares in chunks, because allocating the whole file would double the launcher's run time.
fn has_contents(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    let (mut file, mut buffer) = (File::open(path)?, [0; 64 << 10]);
    for chunk in bytes.chunks(buffer.len()) {
        let actual = &mut buffer[..chunk.len()];
        file.read_exact(actual)?;
        if actual != chunk {
            return Ok(false);
        }
    }
    Ok(file.read(&mut buffer)? == 0)
}

fn check_directory(directory: &Path) -> anyhow::Result<()> {
    const STICKY: u32 = 0o1000;
    let (uid, gid) = get_effective_ids();
    let metadata = directory.metadata()?;
    ensure!(
        metadata.uid() == uid && metadata.mode() & 0o022 == 0,
        "the directory is writable by other users"
    );
    for parent in directory.ancestors().skip(1) {
        let metadata = parent.metadata()?;
        // A gid that equals the uid is the user's private group.
        let shared_write_bits = if metadata.gid() == gid && gid == uid { 0o002 } else { 0o022 };
        let is_protected =
            metadata.mode() & shared_write_bits == 0 || metadata.mode() & STICKY != 0;
        ensure!(
            [0, uid].contains(&metadata.uid()) && is_protected,
            "{parent:?} is writable by other users"
        );
    }
    super::preload::check_preloadable(directory)?;
    let path =
        CString::new(directory.as_os_str().as_bytes()).context("the path contains a NUL byte")?;
    // SAFETY: all zeros is a valid `statvfs`, `path` is NUL-terminated, and the call writes only
    // `status`.
    let flags = unsafe {
        let mut status: libc::statvfs = mem::zeroed();
        libc::statvfs(path.as_ptr(), &mut status);
        status.f_flag
    };
    ensure!(flags & libc::ST_NOEXEC == 0, "the file system is mounted noexec");
    Ok(())
}

/// Returns the effective uid and gid.
fn get_effective_ids() -> (u32, u32) {
    // SAFETY: `geteuid` and `getegid` have no preconditions.
    unsafe { (libc::geteuid(), libc::getegid()) }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn corrupt_library_is_replaced() {
        let home = tempfile::tempdir().unwrap();
        let directories = [home.path().join("cache/aqlhook")];
        let contents = b"whole".repeat(30_000);
        let path = store_file(&directories, "1", "lib.so", &contents).unwrap();
        let truncated = &contents[..contents.len() - 1];
        for corrupt in
            [truncated.to_vec(), [truncated, b"!"].concat(), [&contents, &b"!"[..]].concat()]
        {
            fs::write(&path, corrupt).unwrap();
            assert_eq!(store_file(&directories, "1", "lib.so", &contents).unwrap(), path);
            assert!(fs::read(&path).unwrap() == contents);
        }
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn insecure_or_unpreloadable_directory_is_skipped() {
        let home = tempfile::tempdir().unwrap();
        let directories = ["open", "open/below", "a b", "good"].map(|name| home.path().join(name));
        fs::create_dir(&directories[0]).unwrap();
        fs::set_permissions(&directories[0], fs::Permissions::from_mode(0o777)).unwrap();
        assert!(store_file(&directories, "1", "lib.so", b"").unwrap().ends_with("good/1/lib.so"));
        let error = store_file(&directories[..3], "1", "lib.so", b"").unwrap_err().to_string();
        assert!(
            error.contains("XDG_CACHE_HOME") && error.contains("writable by other users"),
            "{error}"
        );
    }

    #[test]
    fn directory_of_another_user_is_rejected_even_through_a_symlink() {
        let shared = tempfile::tempdir().unwrap();
        let [directory, link] = ["directory", "link"].map(|name| shared.path().join(name));
        fs::create_dir(&directory).unwrap();
        // Only root can `chown`. For any other user, `/` is a directory of another user.
        let is_chowned = std::os::unix::fs::chown(&directory, Some(54321), None).is_ok();
        let foreign_directory = if is_chowned { directory } else { "/".into() };
        std::os::unix::fs::symlink(&foreign_directory, &link).unwrap();
        assert!(store_file(&[foreign_directory.clone(), link], "planted", "lib.so", b"").is_err());
        assert!(!foreign_directory.join("planted").exists());
    }

    #[test]
    fn last_candidate_is_in_the_temporary_directory() {
        assert!(list_candidate_directories().last().unwrap().starts_with(env::temp_dir()));
    }
}
