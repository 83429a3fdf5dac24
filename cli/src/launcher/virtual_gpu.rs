//! `aqlhook run --virtual-gpu`.

use std::process::Command;

use anyhow::{anyhow, ensure};
use aqlhook::host::virtual_gpu::{OPTIONS_VARIABLE, VirtualGpuOptions, print_diagnostic};

use super::rocm::{INSTALL_HINT, find_rocr};
use super::{library, preload};

#[derive(clap::Args)]
#[group(id = "virtual-gpu-arguments")]
pub struct Arguments {
    /// Run on the virtual GPU, which copies memory but executes no GPU code
    ///
    /// gpus=N               number of GPUs (default: 1)
    /// arch=gfx90a|gfx942   instruction set (default: gfx90a)
    /// kernel-time=TIME     minimum kernel duration, such as 20us (default: 0)
    /// unruly[=SEED]        overlap, reorder and stall packets as far as HSA allows
    /// hang=KERNEL          KERNEL never completes
    /// memory-fault=KERNEL  KERNEL raises a memory fault
    /// queue-error=KERNEL   KERNEL raises a queue error
    /// reset=KERNEL         KERNEL hangs, and the driver resets its GPU
    /// scratch=KERNEL       KERNEL requests scratch memory from the runtime
    #[arg(long, value_name = "key=value,…", verbatim_doc_comment)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "")]
    virtual_gpu: Vec<String>,
}

impl Arguments {
    /// Configures `program` to use the virtual GPU, if `--virtual-gpu` was given.
    pub fn configure_command(&self, program: &mut Command) -> anyhow::Result<()> {
        if self.virtual_gpu.is_empty() {
            return Ok(());
        }
        let options = self.virtual_gpu.join("\n");
        VirtualGpuOptions::parse(&options).map_err(|cause| anyhow!("--virtual-gpu: {cause}"))?;
        let name = program.get_program().to_string_lossy();
        ensure!(
            name.trim().is_empty() || VirtualGpuOptions::parse(&name).is_err(),
            "expected PROGRAM, found the option {name:?}; write --virtual-gpu={name:?}"
        );

        let library = library::get_virtual_gpu_path()?;
        preload::check_preloadable(&library)?;
        preload::preload_library(program, &library);
        program.env(OPTIONS_VARIABLE, options);

        print_diagnostic(format_args!("no GPU code runs, so kernels do not write their output"));
        if find_rocr().is_none() {
            print_diagnostic(format_args!(
                "found no ROCm; unless the program bundles its own, {INSTALL_HINT}"
            ));
        }
        Ok(())
    }
}
