//! Expands the `out=` template to the output path of one process.

use std::path::{Path, PathBuf};

use crate::host::options::value::{ValueError, make_path_absolute};
use crate::host::run::job_launcher::JobRank;
use crate::host::run::process::ProcessIdentity;
use crate::host::run::run_id;

/// The values that identify the process that writes an output.
#[derive(Clone, Debug, Default)]
pub(crate) struct WriterProcess {
    pub process_id: u32,
    pub host_name: String,
    /// `None` if no parallel launcher has started it.
    pub rank: Option<u32>,
    /// The process whose exit ends the run.
    pub leader: Option<ProcessIdentity>,
}

impl WriterProcess {
    pub fn get_current() -> Self {
        Self {
            process_id: std::process::id(),
            host_name: run_id::get_host_name(),
            rank: JobRank::from_environment().map(|job| job.rank),
            leader: run_id::find_leader(),
        }
    }
}

/// An output path with its placeholders expanded.
#[derive(Clone, Debug)]
pub(crate) struct OutputName {
    pub path: PathBuf,
    /// The deepest directory without a placeholder. Directories below it are created on demand.
    pub base_directory: PathBuf,
    /// Whether the template has `%p` or `%r`, so that each rank has its own path.
    pub is_per_rank: bool,
}

impl OutputName {
    pub fn new(template: &str, writer: &WriterProcess) -> Result<Self, ValueError> {
        let (mut path, mut prefix_length, mut is_per_rank) = (String::new(), None, false);
        let mut characters = template.chars();
        while let Some(character) = characters.next() {
            if character != '%' {
                path.push(character);
                continue;
            }
            let letter = characters.next();
            let value = match letter {
                Some('%') => {
                    path.push('%');
                    continue;
                }
                Some('p') => writer.process_id.to_string(),
                Some('h') => writer.host_name.clone(),
                Some('r') => writer.rank.unwrap_or(0).to_string(),
                _ => {
                    let placeholder = String::from_iter(['%'].into_iter().chain(letter));
                    return Err(ValueError::UnknownPlaceholder(placeholder));
                }
            };
            is_per_rank |= letter != Some('h');
            prefix_length.get_or_insert(path.len());
            path += &value;
        }
        let end =
            path[..prefix_length.unwrap_or(path.len())].rfind('/').map_or(0, |slash| slash + 1);
        Ok(Self { base_directory: path[..end].into(), path: path.into(), is_per_rank })
    }

    /// Returns the path for `rank`. Ranks may share neither a host nor file locks, so every rank
    /// except 0 gets a suffix unless `is_per_rank`.
    pub fn get_rank_path(&self, rank: Option<u32>) -> PathBuf {
        match rank {
            Some(rank @ 1..) if !self.is_per_rank => {
                insert_name_suffix(&self.path, &format!("rank{rank}"))
            }
            _ => self.path.clone(),
        }
    }
}

/// Validates `template` and makes it absolute. Escapes any `%` in the working directory or the home
/// directory.
pub(crate) fn make_template_absolute(template: &str) -> Result<String, ValueError> {
    OutputName::new(template, &WriterProcess::default())?;
    let (directory, rest) = match template.strip_prefix("~/") {
        Some(rest) => ("~/", rest),
        None if template.starts_with('/') => return Ok(template.into()),
        None => (".", template),
    };
    Ok(format!(
        "{}/{rest}",
        make_path_absolute(directory)?.trim_end_matches('/').replace('%', "%%")
    ))
}

/// Returns `path` with `suffix` before its extension.
pub(super) fn insert_name_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{suffix}"));
    path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn expand_template(template: &str) -> Result<OutputName, ValueError> {
        OutputName::new(
            template,
            &WriterProcess { process_id: 47, host_name: "n1".into(), rank: Some(3), leader: None },
        )
    }

    #[test]
    fn placeholders_are_expanded_and_ranks_get_distinct_paths() {
        for (template, path, directory) in [
            ("/a/%h/%r-%p.txt", "/a/n1/3-47.txt", "/a"),
            ("/5%%/b/%%p%p", "/5%/b/%p47", "/5%/b"),
            ("/%h.txt", "/n1.rank3.txt", "/"),
            ("/a/log", "/a/log.rank3", "/a"),
        ] {
            let name = expand_template(template).unwrap();
            assert_eq!(
                (name.get_rank_path(Some(3)), name.base_directory),
                (path.into(), directory.into())
            );
        }
    }

    #[test]
    fn an_unknown_placeholder_is_named() {
        for (template, expected) in [("/a%x", "%x"), ("/100%", "%")] {
            assert_matches!(expand_template(template), Err(ValueError::UnknownPlaceholder(placeholder)) if placeholder == expected);
        }
    }
}
