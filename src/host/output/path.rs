//! Resolves an output path, and rejects files and symlinks that another user controls.
//!
//! The kernel's `fs.protected_*` checks cover only some directories, and are often disabled.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

/// The kernel's `MAXSYMLINKS`.
const MAX_SYMLINKS: usize = 40;
const MODE_GROUP_WRITABLE: u32 = 0o020;
const MODE_WORLD_WRITABLE: u32 = 0o002;

/// A path whose symlinks have been resolved and checked.
pub(super) struct ResolvedPath {
    /// Contains no symlink, unless it names a descriptor.
    pub path: PathBuf,
    user_id: u32,
    /// The metadata of the deepest existing directory.
    directory_metadata: Metadata,
    /// Whether the path passes through a directory that any user could have created.
    has_untrusted_ancestor: bool,
}

/// Whether `path` names a descriptor. It may resolve to a regular file that must not be truncated.
fn is_descriptor_path(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|name| path.starts_with(name))
}

/// Creates a file with mode 0600: a capture contains kernel arguments, and any output kernel names.
pub(super) fn create_private_file(path: &Path) -> io::Result<File> {
    File::options().create_new(true).append(true).mode(0o600).open(path)
}

/// Opens a generated path for appending, if it is a regular file of this user with one hard link.
pub(super) fn open_owned_file(path: &Path, options: &mut OpenOptions) -> Option<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = options.append(true).custom_flags(flags).open(path).ok()?;
    let (status, user_id) = (file.metadata().ok()?, rustix::process::geteuid().as_raw());
    (status.is_file() && status.nlink() == 1 && status.uid() == user_id).then_some(file)
}

/// Resolves `path`, and fails unless the rules for a plugin's output allow writing to it.
pub fn resolve_trusted_path(path: &Path) -> io::Result<PathBuf> {
    let resolved = resolve_for_current_user(path)?;
    resolved.validate_existing_file().map(|()| resolved.path)
}

fn resolve_for_current_user(path: &Path) -> io::Result<ResolvedPath> {
    ResolvedPath::resolve(&std::path::absolute(path)?, rustix::process::geteuid().as_raw())
}

/// Opens a file, pipe or device for appending, by the rules for a plugin's output.
pub fn open_trusted_path(path: &Path) -> io::Result<File> {
    resolve_for_current_user(path)?.open()
}

/// Why another user may control a path. It is the payload of a `PermissionDenied` error.
#[derive(Debug, thiserror::Error)]
enum UntrustedPathError {
    #[error("{0:?} is another user's symlink; choose another name")]
    ForeignSymlink(PathBuf),
    #[error("{0:?} is another user's file, which that user could read; choose another name")]
    ForeignFile(PathBuf),
    #[error("{0:?} has several hard links and is in a shared directory; choose another name")]
    HardLink(PathBuf),
}

impl From<UntrustedPathError> for io::Error {
    fn from(error: UntrustedPathError) -> Self {
        Self::new(ErrorKind::PermissionDenied, error)
    }
}

impl ResolvedPath {
    /// Resolves the absolute `path`, which need not exist, for `user_id`.
    pub fn resolve(path: &Path, user_id: u32) -> io::Result<Self> {
        let root = fs::metadata("/")?;
        let mut resolved = Self {
            path: "/".into(),
            user_id,
            directory_metadata: root,
            has_untrusted_ancestor: false,
        };
        let (mut remaining, mut symlink_count) = (path.to_owned(), 0);
        loop {
            let mut components = remaining.components();
            let Some(component) = components.next() else { return Ok(resolved) };
            let mut next_remaining = components.as_path().to_owned();
            match component {
                Component::ParentDir => _ = resolved.path.pop(),
                Component::CurDir => {}
                component => resolved.path.push(component),
            }
            let is_last = next_remaining.as_os_str().is_empty();
            match resolved.path.symlink_metadata() {
                Ok(entry) if !is_descriptor_path(&resolved.path) => {
                    let is_world_writable =
                        resolved.directory_metadata.mode() & MODE_WORLD_WRITABLE != 0;
                    let is_untrusted = !resolved.is_trusted_entry(&entry);
                    if entry.is_symlink() {
                        if is_untrusted
                            && (is_last || is_world_writable || resolved.has_untrusted_ancestor)
                        {
                            return Err(UntrustedPathError::ForeignSymlink(resolved.path).into());
                        }
                        symlink_count += 1;
                        if symlink_count > MAX_SYMLINKS {
                            return Err(io::Error::from_raw_os_error(libc::ELOOP));
                        }
                        next_remaining = resolved
                            .path
                            .read_link()?
                            .components()
                            .chain(&mut components)
                            .collect();
                        resolved.path.pop();
                    } else if entry.is_dir() {
                        resolved.has_untrusted_ancestor |= is_untrusted && is_world_writable;
                        resolved.directory_metadata = entry;
                    }
                }
                // A descriptor path or a missing entry: `open` reports any error.
                _ => {
                    resolved.path.extend(components);
                    return Ok(resolved);
                }
            }
            remaining = next_remaining;
        }
    }

    fn is_trusted_entry(&self, entry: &Metadata) -> bool {
        [0, self.user_id].contains(&entry.uid())
            || entry.uid() == self.directory_metadata.uid() && !self.has_untrusted_ancestor
    }

    fn is_in_shared_directory(&self) -> bool {
        // A group whose id equals `user_id` is the user's private group.
        let writable_mask = if self.directory_metadata.gid() == self.user_id {
            MODE_WORLD_WRITABLE
        } else {
            MODE_WORLD_WRITABLE | MODE_GROUP_WRITABLE
        };
        self.has_untrusted_ancestor || self.directory_metadata.mode() & writable_mask != 0
    }

    fn validate_file(&self, file: &Metadata) -> io::Result<()> {
        if is_descriptor_path(&self.path) || file.file_type().is_char_device() {
            Ok(())
        } else if !self.is_trusted_entry(file) {
            Err(UntrustedPathError::ForeignFile(self.path.clone()).into())
        } else if file.is_file() && file.nlink() > 1 && self.is_in_shared_directory() {
            Err(UntrustedPathError::HardLink(self.path.clone()).into())
        } else {
            Ok(())
        }
    }

    /// Fails if [`Self::open`] would reject the existing file.
    pub fn validate_existing_file(&self) -> io::Result<()> {
        self.path.symlink_metadata().map_or(Ok(()), |file| self.validate_file(&file))
    }

    /// Whether the path is a pipe, a device or a descriptor.
    pub fn is_stream(&self) -> bool {
        is_descriptor_path(&self.path)
            || self.path.symlink_metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
    }

    /// Opens the existing file for appending, or creates one.
    pub fn open(&self) -> io::Result<File> {
        match create_private_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created,
        }
        // Validate before opening, which blocks on a FIFO, and again after, since the entry may
        // have been replaced.
        self.validate_existing_file()?;
        let flags = if is_descriptor_path(&self.path) { 0 } else { libc::O_NOFOLLOW };
        let file = File::options().append(true).custom_flags(flags).open(&self.path)?;
        let status = file.metadata()?;
        self.validate_file(&status)?;
        if status.is_file() && self.is_in_shared_directory() && !is_descriptor_path(&self.path) {
            // Some file systems have no modes.
            let _ = file.set_permissions(Permissions::from_mode(0o600));
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;
    use std::os::unix::fs::{lchown, symlink};

    use super::*;

    /// A world-writable directory like `/tmp`. As root, the test gives its entries to another user.
    /// Otherwise it resolves paths as another user, for whom the entries are untrusted.
    struct SharedDirectory {
        _temporary_root: tempfile::TempDir,
        directory: PathBuf,
        user_id: u32,
    }

    impl SharedDirectory {
        fn new() -> Self {
            let temporary_root = tempfile::tempdir().unwrap();
            let directory = temporary_root.path().join("a/b");
            fs::create_dir_all(&directory).unwrap();
            for ancestor in directory.ancestors().take(3) {
                fs::set_permissions(ancestor, Permissions::from_mode(0o1777)).unwrap();
            }
            let user_id = rustix::process::geteuid().as_raw();
            Self {
                _temporary_root: temporary_root,
                directory,
                user_id: if user_id == 0 { 0 } else { user_id + 1 },
            }
        }

        fn create_as_other_user(&self, name: &str, create: impl FnOnce(&Path) -> io::Result<()>) {
            create(&self.directory.join(name)).unwrap();
            if self.user_id == 0 {
                lchown(self.directory.join(name), Some(54321), None).unwrap();
            }
        }

        fn open_as_user(&self, user_id: u32, name: &str) -> io::Result<File> {
            ResolvedPath::resolve(&self.directory.join(name), user_id)?.open()
        }
    }

    #[test]
    fn entries_of_another_user_are_rejected() {
        let shared = SharedDirectory::new();
        shared.create_as_other_user("file", |path| fs::write(path, ""));
        shared.create_as_other_user("pipe", |path| {
            Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o666.into())?)
        });
        shared.create_as_other_user("dangling", |path| symlink("victim", path));
        shared.create_as_other_user("device", |path| symlink("/dev/null", path));
        shared.create_as_other_user("dir_link", |path| symlink(".", path));
        shared.create_as_other_user("directory", |path| fs::create_dir(path));
        shared.create_as_other_user("directory/file", |path| fs::write(path, ""));
        for name in [
            "file",
            "pipe",
            "dangling",
            "device",
            "dir_link/victim",
            "directory/file",
            "directory/../file",
        ] {
            let error = shared.open_as_user(shared.user_id, name).unwrap_err().to_string();
            assert!(error.contains("is another user's"), "{name}: {error}");
        }
        assert!(!shared.directory.join("victim").exists());
        shared.open_as_user(shared.user_id, "directory/new").unwrap();
    }

    #[test]
    fn own_symlinks_are_followed_and_files_get_mode_0600() {
        let (shared, user_id) = (SharedDirectory::new(), rustix::process::geteuid().as_raw());
        let path = |name: &str| shared.directory.join(name);
        fs::write(path("earlier"), "").unwrap();
        fs::set_permissions(path("earlier"), Permissions::from_mode(0o666)).unwrap();
        symlink("../b/./new", path("link")).unwrap();
        symlink(&shared.directory, path("dir_link")).unwrap();
        symlink("loop", path("loop")).unwrap();
        for (name, target) in [("earlier", "earlier"), ("dir_link/link", "new")] {
            shared.open_as_user(user_id, name).unwrap();
            assert_eq!(path(target).metadata().unwrap().mode() & 0o777, 0o600);
        }
        assert_eq!(
            shared.open_as_user(user_id, "loop").unwrap_err().raw_os_error(),
            Some(libc::ELOOP)
        );

        fs::hard_link(path("earlier"), path("second")).unwrap();
        let error = shared.open_as_user(user_id, "second").unwrap_err();
        assert_matches!(error.downcast(), Ok(UntrustedPathError::HardLink(_)));
    }
}
