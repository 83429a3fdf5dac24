//! Identifies the run that a process belongs to.

use std::fs;

use super::job_launcher::JobRank;
use super::process::ProcessIdentity;

const OUTPUTS_VARIABLE: &str = "AQLHOOK_OUTPUTS";
const ID_KEY: &str = "id=";
const LEADER_KEY: &str = "leader=";
/// Starts the id of a run that no parallel launcher has started.
const LOCAL_RUN_PREFIX: &str = "aqlhook-run/";
const RANK_SEPARATOR: char = '@';

/// Returns the fields of `AQLHOOK_OUTPUTS` that make this process the leader of a new run.
pub fn describe_new_run() -> String {
    let leader = ProcessIdentity::from_process_id(std::process::id()).unwrap_or_default();
    format!("{ID_KEY}{} {LEADER_KEY}{leader}", create_run_id(leader))
}

/// Returns the id that all processes of this run share.
pub fn get_run_id() -> String {
    get_launcher_field(ID_KEY).unwrap_or_else(|| create_run_id(find_leader().unwrap_or_default()))
}

/// Returns the rank in `run_id`, if each rank of its job has an id of its own.
pub fn get_run_id_rank(run_id: &str) -> Option<u32> {
    run_id.rsplit_once(RANK_SEPARATOR)?.1.parse().ok()
}

/// Returns the process on this host whose exit ends the run.
pub(crate) fn find_leader() -> Option<ProcessIdentity> {
    let launcher = get_launcher_field(LEADER_KEY).and_then(|field| ProcessIdentity::parse(&field));
    launcher.filter(ProcessIdentity::is_running).or_else(ProcessIdentity::find_oldest_ancestor)
}

/// Whether `header` contains the id of a run on another host that no parallel launcher started.
/// This host cannot determine whether such a run is still active.
pub(crate) fn is_from_another_host(header: &[u8]) -> bool {
    let header = String::from_utf8_lossy(header);
    let mut parts = header.split_once(LOCAL_RUN_PREFIX).map_or("", |(_, id)| id).split('/');
    // A container has a new host name and the same boot id; a reboot gives the reverse.
    (parts.next().zip(parts.next()))
        .is_some_and(|(host, boot)| host != get_host_name() && boot != get_short_boot_id())
}

/// Returns the host's name, in a form that is safe in a file name and in a run id.
pub(crate) fn get_host_name() -> String {
    escape_id_component(&rustix::system::uname().nodename().to_string_lossy())
}

fn create_run_id(leader: ProcessIdentity) -> String {
    let local_id = format!("{}/{}/{leader}", get_host_name(), get_short_boot_id());
    match JobRank::from_environment() {
        None => format!("{LOCAL_RUN_PREFIX}{local_id}"),
        // An interactive job step has one rank, and its runs all have the step's id.
        Some(JobRank { rank_count: Some(1), .. }) => format!("aqlhook-job/{local_id}"),
        Some(JobRank { job_id: Some(id), .. }) => {
            format!("aqlhook-job/{}", escape_id_component(&id))
        }
        Some(JobRank { rank, .. }) => format!("aqlhook-job/{local_id}{RANK_SEPARATOR}{rank}"),
    }
}

fn get_launcher_field(key: &str) -> Option<String> {
    let fields = std::env::var(OUTPUTS_VARIABLE).ok()?;
    fields.split(' ').find_map(|field| Some(field.strip_prefix(key)?.into()))
}

fn get_short_boot_id() -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    boot_id.chars().take(8).collect()
}

fn escape_id_component(text: &str) -> String {
    text.replace(['/', ' ', RANK_SEPARATOR], "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_host_differs_in_both_its_name_and_its_boot_id() {
        let (host, boot) = (get_host_name(), get_short_boot_id());
        for (id, expected) in [
            (format!("{LOCAL_RUN_PREFIX}other-{host}/x/1.2"), true),
            (format!("{LOCAL_RUN_PREFIX}other-{host}/{boot}/1.2"), false),
            (format!("{LOCAL_RUN_PREFIX}{host}/x/1.2"), false),
            ("aqlhook-job/other/x/1.2".into(), false),
        ] {
            let header = [b"\x89\0", id.as_bytes(), b"\xff"].concat();
            assert_eq!(is_from_another_host(&header), expected, "{id}");
        }
    }
}
