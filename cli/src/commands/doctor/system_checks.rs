//! The checks that do not start ROCr.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use aqlhook::host::{Configuration, Spec};
use aqlhook_common::builtin_plugins;
use aqlhook_common::self_test::CheckResult;
use rustix::fs::Access;

use crate::launcher::rocm::{self, INSTALL_HINT, get_nonempty_variable};

pub fn check_rocr() -> Result<PathBuf, String> {
    if let Some(prefix) = get_nonempty_variable("ROCM_PATH")
        .filter(|prefix| rocm::find_rocr_in_prefix(prefix.as_ref()).is_none())
    {
        return Err(format!(
            "ROCM_PATH is {prefix:?}, which contains no lib/libhsa-runtime64.so.1; correct or unset it"
        ));
    }
    let found = rocm::find_rocr().ok_or(format!("found none; {INSTALL_HINT}"))?;
    found.canonicalize().map_err(|error| format!("{found:?}: {error}; {INSTALL_HINT}"))
}

pub fn check_driver() -> CheckResult {
    check_driver_in(Path::new("/dev"))
}

fn check_driver_in(devices: &Path) -> CheckResult {
    const GROUP_HINT: &str = "join the group that owns it, usually render or video \
                          (`sudo usermod -aG render,video $USER`), and log in again";
    const CONTAINER_HINT: &str = "give a container `--device /dev/kfd --device /dev/dri`";
    let check_access = |path: &Path| rustix::fs::access(path, Access::READ_OK | Access::WRITE_OK);
    let kfd = devices.join("kfd");
    check_access(&kfd).map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!(
            "there is no {kfd:?}, so no GPU; load the amdgpu driver, {CONTAINER_HINT}, or try \
             --virtual-gpu"
        ),
        _ => format!("cannot use {kfd:?}: {error}; {GROUP_HINT}"),
    })?;
    let dri = devices.join("dri");
    let entries = dri.read_dir().into_iter().flatten().flatten();
    let nodes = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("renderD"));
    let nodes: Vec<_> = nodes.map(|node| node.path()).collect();
    match (nodes.first(), nodes.iter().filter(|node| check_access(node).is_ok()).count()) {
        (None, _) => Err(format!("{dri:?} contains no render node; {CONTAINER_HINT}")),
        (Some(node), 0) => Err(format!("cannot use {node:?}; {GROUP_HINT}")),
        (_, count) => Ok(format!("{} and {count} of {} render nodes", kfd.display(), nodes.len())),
    }
}

/// Once rocprofiler-register has started rocprofiler-sdk, ROCr ignores `HSA_TOOLS_LIB`.
pub fn check_rocprofiler() -> String {
    let get_lowercase = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().to_lowercase());
    let is_off = |value: &str| ["0", "off", "false", "no", "n", "f"].contains(&value);
    let trigger = [
        get_nonempty_variable("ROCP_TOOL_LIBRARIES").map(|_| "ROCP_TOOL_LIBRARIES"),
        get_nonempty_variable("ROCPROFILER_REGISTER_LIBRARY")
            .map(|_| "ROCPROFILER_REGISTER_LIBRARY"),
        Some("ROCPROFILER_REGISTER_FORCE_LOAD").filter(|name| {
            get_lowercase(name).is_some_and(|value| !value.is_empty() && !is_off(&value))
        }),
        Some("LD_PRELOAD").filter(|name| {
            get_lowercase(name).is_some_and(|value| value.contains("rocprofiler-sdk"))
        }),
    ];
    trigger.into_iter().flatten().next().map_or(
        "no variable starts rocprofiler-sdk".into(),
        |name| {
            format!(
                "{name} starts rocprofiler-sdk, so HSA_TOOLS_LIB alone will not load aqlhook; use \
             `aqlhook run`, or LD_PRELOAD"
            )
        },
    )
}

/// Validates `AQLHOOK_PLUGINS`. Returns `None` if that variable is unset or empty.
pub fn check_plugins() -> Option<CheckResult> {
    let (list, builtins) =
        (get_nonempty_variable("AQLHOOK_PLUGINS")?, builtin_plugins::get_definitions());
    let check = |spec: &Spec| {
        let plugin = Configuration::resolve(spec, &builtins)?;
        plugin.check_output().map(|_| plugin.definition().name().to_owned())
    };
    let names: Result<Vec<_>, _> = Spec::parse_list(&list.to_string_lossy())
        .and_then(|specs| specs.iter().map(check).collect());
    Some(match names {
        Ok(names) => Ok(format!("AQLHOOK_PLUGINS names {}", names.join(", "))),
        Err(error) => Err(format!("correct or unset AQLHOOK_PLUGINS: {error}")),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn driver_check_requires_kfd_and_a_render_node() {
        let devices = tempfile::tempdir().unwrap();
        let path = |name| devices.path().join(name);
        assert!(check_driver_in(devices.path()).unwrap_err().contains("amdgpu"));
        fs::write(path("kfd"), "").unwrap();
        fs::create_dir(path("dri")).unwrap();
        fs::write(path("dri/card0"), "").unwrap();
        assert!(check_driver_in(devices.path()).unwrap_err().contains("no render node"));
        std::os::unix::fs::symlink("gone", path("dri/renderD128")).unwrap();
        assert!(check_driver_in(devices.path()).unwrap_err().contains("usermod"));
        fs::write(path("dri/renderD129"), "").unwrap();
        assert!(check_driver_in(devices.path()).unwrap().ends_with("1 of 2 render nodes"));
    }
}
