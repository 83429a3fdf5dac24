//! The options of `--virtual-gpu=`, which the launcher validates and the driver reads.

use std::io::Write;
use std::time::Duration;

use crate::host::Spec;

const MAX_GPUS: usize = 16;
const OPTION_NAMES: &str =
    "gpus, arch, kernel-time, unruly, hang, memory-fault, queue-error, reset and scratch";

/// The configuration of the virtual GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualGpuOptions {
    /// The number of GPUs.
    pub gpu_count: usize,
    /// The target of the code objects that they load.
    pub architecture: Architecture,
    /// The minimum duration of an application kernel.
    pub kernel_time: Duration,
    /// The seed of the `unruly` option, which randomizes completion order.
    pub reordering_seed: Option<u64>,
    /// Kernel names, each with the fault that every launch injects.
    pub faults: Vec<(String, KernelFault)>,
}

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// MI200.
    Gfx90a,
    /// MI300. ROCr 5.2 does not support it.
    Gfx942,
}

/// A fault that is injected into a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFault {
    /// The kernel never completes.
    Hang,
    /// The kernel accesses an unmapped page.
    Memory,
    /// The kernel executes an illegal instruction.
    QueueError,
    /// The kernel hangs, and the driver resets its GPU.
    Reset,
    /// The kernel requests scratch memory from ROCr, and then runs.
    Scratch,
}

/// Why [`VirtualGpuOptions::parse`] rejects its input.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OptionsError {
    #[error("{0}")]
    Syntax(String),
    #[error("separate options with commas, not `;`")]
    Semicolon,
    #[error("there is no option {0:?}; the choices are {OPTION_NAMES}")]
    UnknownKey(String),
    #[error("{0} is given twice")]
    DuplicateKey(String),
    #[error("{key} needs a value: {expected}")]
    MissingValue { key: String, expected: String },
    #[error("{key} must be {expected}, not {value:?}")]
    InvalidValue { key: String, value: String, expected: String },
    #[error("the kernel {0:?} is given two faults")]
    DuplicateFault(String),
}

impl VirtualGpuOptions {
    /// Parses `key=value,…`, with the quoting rules of plugin options.
    pub fn parse(text: &str) -> Result<Self, OptionsError> {
        let mut options = Self {
            gpu_count: 1,
            architecture: Architecture::Gfx90a,
            kernel_time: Duration::ZERO,
            reordering_seed: None,
            faults: Vec::new(),
        };
        let mut keys = Vec::new();
        for line in text.lines() {
            let specs = Spec::parse_list(&format!("gpu:{line}")).map_err(|error| match error {
                crate::host::Error::Syntax { cause, .. } => OptionsError::Syntax(cause),
                other => OptionsError::Syntax(other.to_string()),
            })?;
            let [spec] = &specs[..] else {
                return Err(OptionsError::Semicolon);
            };
            for (key, value) in &spec.options {
                let (key, fault_count) = (key.replace(['_', ' '], "-"), options.faults.len());
                options.set_option(&key, value.as_deref().filter(|value| !value.is_empty()))?;
                if options.faults.len() == fault_count && keys.contains(&key) {
                    return Err(OptionsError::DuplicateKey(key));
                }
                keys.push(key);
            }
        }
        Ok(options)
    }

    fn set_option(&mut self, key: &str, value: Option<&str>) -> Result<(), OptionsError> {
        let lowercase = value.unwrap_or_default().to_lowercase();
        let create_error = |expected: &str| {
            let (key, expected) = (key.to_owned(), expected.to_owned());
            match value {
                Some(value) => OptionsError::InvalidValue { key, value: value.into(), expected },
                None => OptionsError::MissingValue { key, expected },
            }
        };
        let mut add_fault = |fault| {
            let kernel = value.ok_or_else(|| create_error("a kernel's name"))?;
            if self.faults.iter().any(|(name, _)| name == kernel) {
                return Err(OptionsError::DuplicateFault(kernel.into()));
            }
            self.faults.push((kernel.to_owned(), fault));
            Ok(())
        };
        match key {
            "hang" => add_fault(KernelFault::Hang)?,
            "memory-fault" => add_fault(KernelFault::Memory)?,
            "queue-error" => add_fault(KernelFault::QueueError)?,
            "reset" => add_fault(KernelFault::Reset)?,
            "scratch" => add_fault(KernelFault::Scratch)?,
            "gpus" => {
                let count = lowercase.parse().ok().filter(|count| (1..=MAX_GPUS).contains(count));
                self.gpu_count =
                    count.ok_or_else(|| create_error(&format!("from 1 to {MAX_GPUS}")))?;
            }
            "arch" => {
                self.architecture = match lowercase.as_str() {
                    "gfx90a" => Architecture::Gfx90a,
                    "gfx942" => Architecture::Gfx942,
                    _ => return Err(create_error("gfx90a or gfx942")),
                }
            }
            "kernel-time" => {
                self.kernel_time = humantime::parse_duration(&lowercase)
                    .map_err(|_| create_error("a time such as 20us or 5ms"))?;
            }
            "unruly" => {
                let seed = value.map_or(Ok(1), str::parse);
                self.reordering_seed =
                    Some(seed.map_err(|_| create_error("an integer, the seed"))?);
            }
            _ => return Err(OptionsError::UnknownKey(key.into())),
        }
        Ok(())
    }
}

/// The environment variable that passes [`VirtualGpuOptions`] to a process and its children.
pub const OPTIONS_VARIABLE: &str = "AQLHOOK_VIRTUAL_GPU";

/// Writes one line on stderr.
pub fn print_diagnostic(message: std::fmt::Arguments<'_>) {
    let _ = crate::host::Stderr.write_all(format!("aqlhook: virtual GPU: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_whitespace_and_newlines_are_ignored() {
        let canonical =
            VirtualGpuOptions::parse("gpus=2,arch=gfx942,kernel-time=5ms,unruly=7,hang=Gemm");
        let text = " GPUs = 2 , Arch=GFX942,,\r\n\nKernel_Time = 5 MS\nUNRULY=7, Hang = Gemm ,";
        let expected = VirtualGpuOptions {
            gpu_count: 2,
            architecture: Architecture::Gfx942,
            kernel_time: Duration::from_millis(5),
            reordering_seed: Some(7),
            faults: vec![("Gemm".into(), KernelFault::Hang)],
        };
        assert_eq!(
            [VirtualGpuOptions::parse(text), canonical],
            [Ok(expected.clone()), Ok(expected)]
        );
    }

    #[test]
    fn an_error_names_its_cause() {
        for (text, cause) in [
            ("gpu=2", "no option \"gpu\"; the choices are gpus"),
            ("gpus=17", "from 1 to 16, not \"17\""),
            ("gpus=1,gpus=2", "gpus is given twice"),
            ("arch=gfx1100", "gfx90a or gfx942"),
            ("kernel-time=5", "a time such as"),
            ("unruly=very", "the seed"),
            ("hang", "needs a value: a kernel's name"),
            ("hang=a,scratch=a", "two faults"),
            ("hang='a", "never closed"),
            ("gpus=2;unruly", "commas"),
        ] {
            let error = VirtualGpuOptions::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
