//! The line format of `aqlhook doctor`, and the constants that it shares with the self-test
//! process.

use std::io::Write;

/// The first word of a failed check.
pub const FAILURE_LABEL: &str = "FAIL";
/// The name of the self-test's plugin.
pub const PLUGIN_NAME: &str = "self-test";
/// The name of the check that the self-test's plugin reports.
pub const PACKETS_CHECK_NAME: &str = "packets";
/// Exceeds the capacity of the self-test's queue, so that the ring wraps around.
pub const BARRIER_COUNT: usize = 200;
/// The delay before the last barrier's dependency is satisfied.
pub const LAST_BARRIER_DELAY: std::time::Duration = std::time::Duration::from_millis(20);
/// The advice for a failure that the user cannot fix.
pub const BUG_REPORT_HINT: &str = "please report this output to the aqlhook project";

/// `Ok` describes a passed check. `Err` describes a failure and its remedy.
pub type CheckResult = Result<String, String>;

/// Prints one line for the check `name`, and returns whether `result` is `Ok`.
pub fn print_check_result(name: &str, result: CheckResult) -> bool {
    let (Ok(text) | Err(text)) = &result;
    let label = if result.is_ok() { "ok" } else { FAILURE_LABEL };
    let _ = writeln!(
        std::io::stdout(),
        "{label:4}  {name:11}  {}",
        text.replace(char::is_control, " ")
    );
    result.is_ok()
}
