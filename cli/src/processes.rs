//! Reads the state of other processes from `/proc`.

use std::collections::HashMap;
use std::fs;

pub struct ProcessStatus {
    pub name: String,
    pub is_stopped: bool,
    parent_pid: u32,
}

pub fn read_status(pid: u32) -> Option<ProcessStatus> {
    let text = read_proc_file(pid, "stat");
    // The name may contain any character, including parentheses.
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let mut fields = rest.split_whitespace();
    let is_stopped = fields.next()? == "T";
    Some(ProcessStatus { name: name.into(), is_stopped, parent_pid: fields.next()?.parse().ok()? })
}

/// Returns the contents of `/proc/{pid}/{file}`, or an empty string if it cannot be read.
pub fn read_proc_file(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

/// Returns `root_pid`, followed by its descendants.
pub fn list_process_tree(root_pid: u32) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse()
            && let Some(status) = read_status(pid)
        {
            children.entry(status.parent_pid).or_default().push(pid);
        }
    }
    let (mut pids, mut index) = (vec![root_pid], 0);
    while let Some(parent) = pids.get(index) {
        pids.extend(children.remove(parent).unwrap_or_default());
        index += 1;
    }
    pids
}
