//! Checks each packet against AQL, its GPU and its kernel, before it reaches hardware.
#![forbid(unsafe_code)]

mod checks;
mod findings;
mod rule;
mod unloaded;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aqlhook::{Event, Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};
use checks::PacketChecker;
use findings::FindingLog;
use rule::Rule;
use unloaded::UnloadedKernels;

/// The `validate` plugin.
pub struct Validate(Arc<ValidatorState>);

/// Rewriters take these locks only for a packet that has a finding.
struct ValidatorState {
    host: Host,
    findings: Mutex<FindingLog>,
    unloaded_kernels: Mutex<UnloadedKernels>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Plugin for Validate {
    const INFO: Info = Info::new("validate", "Checks each packet before it reaches hardware")
        .needs(Needs::OUTPUT)
        .needs(Needs::KERNELS)
        .options(&[
            Opt::text("ignore", "rules to leave unchecked, with + between them").default(""),
            Opt::integer("limit", "the maximum number of findings to show for each rule")
                .default("10"),
        ])
        .commands("summary  the number of findings of each rule");

    fn new(host: &Host) -> Result<Self> {
        let ignored = Rule::parse_list(&host.option::<String>("ignore")?)?;
        let findings = Mutex::new(FindingLog::new(host, ignored, host.option("limit")?));
        Ok(Self(Arc::new(ValidatorState {
            host: host.clone(),
            findings,
            unloaded_kernels: Mutex::default(),
        })))
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (state, queue) = (Arc::clone(&self.0), queue.clone());
        Rewriter::new(move |batch, _| {
            for input in batch {
                PacketChecker { state: &state, queue: &queue, input }.check_packet();
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        if let Event::CodeObjectUnloaded(code_object) = event {
            lock(&self.0.unloaded_kernels).add_code_object(code_object);
        }
        Ok(())
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        match words {
            [word] if word.eq_ignore_ascii_case("summary") => Ok(lock(&self.0.findings)
                .format_summary()
                .unwrap_or("validate: no findings\n".into())),
            _ => Err("the only command is `summary`".into()),
        }
    }

    fn finish(&mut self) -> Result {
        if let Some(summary) = lock(&self.0.findings).format_summary() {
            write!(self.0.host.output(), "{summary}");
        }
        Ok(())
    }
}
