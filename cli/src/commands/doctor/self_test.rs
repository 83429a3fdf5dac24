//! The child process of `aqlhook doctor`: a small HSA application that runs under the tool
//! library's self-test plugin.

use std::ffi::{CStr, OsString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use aqlhook::aql::{Barrier, Condition, HsaQueue, Packet, Signal};
use aqlhook_common::self_test::{
    BARRIER_COUNT, BUG_REPORT_HINT, CheckResult, LAST_BARRIER_DELAY, PLUGIN_NAME,
    print_check_result,
};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use rustix::process::{self, DumpableBehavior};

/// The prefix of a line that names the next step, so that the parent can report where a failure
/// occurred.
pub const STEP_PREFIX: &str = "step: ";

const AGENT_INFO_DEVICE: u32 = 17;
const DEVICE_TYPE_GPU: u32 = 1;
const QUEUE_SLOTS: u32 = 64;

#[derive(clap::Args)]
pub struct Arguments {
    rocr: PathBuf,
    other_tools: OsString,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if let Err(failure) = run_test(&arguments) {
        print_check_result(PLUGIN_NAME, Err(failure));
    }
    print_step("exiting");
    Ok(ExitCode::SUCCESS)
}

fn print_step(description: &str) {
    println!("{STEP_PREFIX}{description}");
}

/// Calls a ROCr function. Each argument is written `value => type`.
macro_rules! call_rocr {
    ($rocr:expr, $name:ident($($value:expr => $type:ty),*) -> $result:ty) => {
        $rocr.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name))
            .map_err(|_| format!("ROCr has no {}; install it again", stringify!($name)))?($($value),*)
    };
    ($rocr:expr, $name:ident($($arguments:tt)*)) => {
        check_status($rocr, stringify!($name), call_rocr!($rocr, $name($($arguments)*) -> u32))?
    };
}

fn check_status(rocr: &Library, function: &str, status: u32) -> Result<(), String> {
    if status == 0 {
        return Ok(());
    }
    let mut text = c"an unknown error".as_ptr();
    // SAFETY: the signature matches `hsa.h`, and ROCr's status strings are static.
    let text = unsafe {
        call_rocr!(rocr, hsa_status_string(status => u32, &mut text => *mut *const c_char) -> u32);
        CStr::from_ptr(text).to_string_lossy()
    };
    Err(format!(
        "{function} failed with {status:#x} ({text}); if `rocminfo` fails too, repair the driver or \
         ROCm, and otherwise {BUG_REPORT_HINT}"
    ))
}

/// Loads the library at `path`, and never unloads it.
fn load_library(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: `path` is ROCr or a tool in `HSA_TOOLS_LIB`, whose initializers are safe to run in
    // any HSA application.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) };
    library.map(|library| &*Box::leak(library.into())).map_err(|error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    })
}

fn run_test(arguments: &Arguments) -> Result<(), String> {
    unsafe extern "C" fn collect_agent(agent: u64, agents: *mut Vec<u64>) -> u32 {
        // SAFETY: `agents` is the vector that `run_test` lends to `hsa_iterate_agents`.
        unsafe { (*agents).push(agent) };
        0
    }
    type AgentCallback = unsafe extern "C" fn(u64, *mut Vec<u64>) -> u32;

    print_step("loading ROCr");
    let rocr = load_library(&arguments.rocr).map_err(|cause| {
        format!("cannot load ROCr: {cause}; install what is missing, or set LD_LIBRARY_PATH")
    })?;
    for tool in split_tool_list(&arguments.other_tools.to_string_lossy()) {
        print_step(&format!("loading {tool:?}"));
        print_check_result("other tool", check_other_tool(&tool));
    }
    let (mut agents, mut gpu_count) = (Vec::new(), 0);
    print_step("starting ROCr and its tools");
    // SAFETY: the types are those of `hsa.h`, and each pointer is to a value of the right type.
    unsafe {
        call_rocr!(rocr, hsa_init());
        call_rocr!(rocr, hsa_iterate_agents(collect_agent => AgentCallback, &mut agents => *mut Vec<u64>));
        for agent in agents {
            let mut device = 0;
            call_rocr!(rocr, hsa_agent_get_info(agent => u64, AGENT_INFO_DEVICE => u32, &mut device => *mut u32));
            if device == DEVICE_TYPE_GPU {
                print_step(&format!("sending packets to GPU {gpu_count}"));
                send_barriers(rocr, agent)?;
                gpu_count += 1;
            }
        }
        print_step("shutting ROCr down");
        call_rocr!(rocr, hsa_shut_down());
    }
    (gpu_count > 0).ok_or(
        "ROCr sees no GPU; unset ROCR_VISIBLE_DEVICES, or install a ROCm that supports this one"
            .into(),
    )
}

/// Submits barriers one at a time, each with a completion signal. The last waits for the host.
///
/// # Safety
/// `hsa_init` has succeeded in `rocr`, and `gpu` is one of its agents.
unsafe fn send_barriers(rocr: &Library, gpu: u64) -> Result<(), String> {
    let (mut queue, mut signals) = (null_mut(), [Signal::NONE; 2]);
    // SAFETY: the types are those of `hsa.h`. A slot is free, since each packet is waited for.
    unsafe {
        call_rocr!(rocr, hsa_queue_create(gpu => u64, QUEUE_SLOTS => u32, 0 => u32, null() => *const c_void,
            null() => *const c_void, 0 => u32, 0 => u32, &mut queue => *mut *mut HsaQueue));
        for signal in &mut signals {
            call_rocr!(rocr, hsa_signal_create(1 => i64, 0 => u32, null() => *const u64, signal => *mut Signal));
        }
        let store = |signal, value| {
            call_rocr!(rocr, hsa_signal_store_screlease(signal => Signal, value => i64) -> ());
            Ok::<_, String>(())
        };
        let [completion_signal, dependency_signal] = signals;
        for number in 1..=BARRIER_COUNT {
            let barrier = if number == BARRIER_COUNT {
                Barrier::all([dependency_signal])
            } else {
                Barrier::new()
            };
            store(completion_signal, 1)?;
            let index = call_rocr!(rocr, hsa_queue_add_write_index_relaxed(queue => *mut HsaQueue, 1 => u64) -> u64);
            publish_packet(
                &*queue,
                index,
                Packet::from(barrier).with_completion_signal(completion_signal),
            );
            store((*queue).doorbell_signal, index.cast_signed())?;
            if number == BARRIER_COUNT {
                std::thread::sleep(LAST_BARRIER_DELAY);
                if call_rocr!(rocr, hsa_signal_load_scacquire(completion_signal => Signal) -> i64)
                    != 1
                {
                    return Err(format!(
                        "a barrier did not wait for its signal; {BUG_REPORT_HINT}"
                    ));
                }
                store(dependency_signal, 0)?;
            }
            while call_rocr!(rocr, hsa_signal_wait_scacquire(completion_signal => Signal, Condition::EQ => Condition,
                0 => i64, u64::MAX => u64, 0 => u32) -> i64)
                != 0
            {}
        }
        call_rocr!(rocr, hsa_queue_destroy(queue => *mut HsaQueue));
        for signal in signals {
            call_rocr!(rocr, hsa_signal_destroy(signal => Signal));
        }
    }
    Ok(())
}

/// # Safety
/// The caller has reserved `index`, and its slot is free.
unsafe fn publish_packet(queue: &HsaQueue, index: u64, packet: Packet) {
    let [first, rest @ ..]: [u64; 8] = aqlhook::bytemuck::cast(*packet.bytes());
    let slot = (queue.base_address + index % u64::from(queue.size) * 64) as *mut u64;
    // SAFETY: `slot` is inside the ring, and is reserved and free, so only this thread writes it.
    unsafe {
        slot.add(1).cast::<[u64; 7]>().write(rest);
        AtomicU64::from_ptr(slot).store(first, Ordering::Release);
    }
}

fn check_other_tool(name: &str) -> CheckResult {
    const HINT: &str = "correct it in HSA_TOOLS_LIB, which has spaces between its entries";
    let tool = load_library(name.as_ref()).map_err(|cause| format!("{cause}; {HINT}"))?;
    // SAFETY: the symbol is only looked up, and never dereferenced.
    match unsafe { tool.get::<*const c_void>("OnLoad") } {
        Ok(_) => Ok(format!("{name} is loaded after aqlhook")),
        Err(_) => Err(format!("{name} is not an HSA tool, since it has no OnLoad; {HINT}")),
    }
}

fn split_tool_list(list: &str) -> Vec<String> {
    let (mut names, mut name, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = list.trim_ascii().chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => name.extend(characters.next()),
            '"' => is_quoted = !is_quoted,
            ' ' if !is_quoted => names.push(std::mem::take(&mut name)),
            _ => name.push(character),
        }
    }
    names.into_iter().chain([name]).filter(|name| !name.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn split_tool_list_handles_quotes_and_escapes() {
        assert_eq!(super::split_tool_list(r#" a  "b c" d\ \"e:f "#), ["a", "b c", "d \"e:f"]);
    }
}
