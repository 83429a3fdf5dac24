//! Reads a process's rank and its job's id from the variables that parallel launchers set.

struct LauncherVariables {
    rank: &'static str,
    rank_count: &'static str,
    /// Together they identify one start of the job, on every host.
    job_id: &'static [&'static str],
}

/// A launcher precedes those that it may run under: torchrun, Open MPI, MPICH and Intel MPI,
/// MVAPICH, Flux, PALS, Slurm, any other PMIx.
const LAUNCHERS: [LauncherVariables; 8] = {
    const fn define_launcher(
        rank: &'static str,
        rank_count: &'static str,
        job_id: &'static [&'static str],
    ) -> LauncherVariables {
        LauncherVariables { rank, rank_count, job_id }
    }
    [
        define_launcher("RANK", "WORLD_SIZE", &["TORCHELASTIC_RUN_ID"]),
        define_launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
        define_launcher("PMI_RANK", "PMI_SIZE", &[]),
        define_launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", &[]),
        define_launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", &["FLUX_JOB_ID"]),
        define_launcher("PALS_RANKID", "PMI_SIZE", &["PALS_APID"]),
        define_launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
        define_launcher("PMIX_RANK", "PMIX_SIZE", &["PMIX_NAMESPACE"]),
    ]
};

/// A process's rank in a parallel job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct JobRank {
    pub rank: u32,
    /// `None` if the launcher does not set it.
    pub rank_count: Option<u32>,
    pub job_id: Option<String>,
}

impl JobRank {
    /// `None` if no parallel launcher has started this process.
    pub fn from_environment() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(get_variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let get_number = |name| get_variable(name)?.trim().parse::<u32>().ok();
        let get_rank = |launcher: &LauncherVariables| {
            Some((get_number(launcher.rank)?, get_number(launcher.rank_count)))
        };
        let get_job_id = |launcher: &LauncherVariables| {
            let parts: Option<Vec<_>> =
                launcher.job_id.iter().map(|name| get_variable(name)).collect();
            // "none" is torchrun's default for every job.
            Some(parts?.join(".")).filter(|id| !id.is_empty() && id != "none")
        };
        let (rank, rank_count) = LAUNCHERS.iter().find_map(get_rank)?;
        // One launcher may set the variables of several: Flux and PALS also set PMI_RANK.
        let job_id = LAUNCHERS
            .iter()
            .filter(|launcher| get_rank(launcher) == Some((rank, rank_count)))
            .find_map(get_job_id);
        Some(Self { rank, rank_count, job_id })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_gives_the_rank_and_the_job_id() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=70 SLURM_STEP_ID=4";
        for (variables, rank, job_id) in [
            ("", 1, Some("70.4")),
            ("FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_JOB_ID=f2", 5, Some("f2")),
            (
                "PMI_RANK=5 PMI_SIZE=8 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_JOB_ID=f2",
                5,
                Some("f2"),
            ),
            ("PALS_RANKID=6 PALS_APID=a-b", 6, Some("a-b")),
            ("RANK=1 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none", 1, None),
        ] {
            let get_variable = |name: &str| {
                let mut pairs = variables.split(' ').chain(slurm.split(' '));
                pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            };
            let job = JobRank::from_variables(get_variable).unwrap();
            assert_eq!((job.rank, job.job_id.as_deref()), (rank, job_id), "{variables}");
        }
        assert_eq!(JobRank::from_variables(|_| None), None);
    }
}
