//! A program of named cases (`test.h`) that starts ROCr with `api_table_tool.c` loaded.

use std::path::{Path, PathBuf};

use crate::support::{AQLHOOK, Rocm, Run};

pub struct Cases {
    program: PathBuf,
    tool: PathBuf,
}

/// Returns the names of the `TEST` cases of `program`. There is at least one.
pub fn list_cases(program: &Path) -> Vec<String> {
    let names = Run::new(AQLHOOK, program).assert_success().stdout;
    assert!(!names.is_empty());
    names.lines().map(String::from).collect()
}

impl Cases {
    pub fn new(rocm: &Rocm, source: &str) -> Self {
        Self { program: rocm.build_program(source), tool: rocm.build_library("api_table_tool.c") }
    }

    pub fn get_names(&self) -> Vec<String> {
        list_cases(&self.program)
    }

    pub fn create_run(&self, case: &str) -> Run {
        Run::new(AQLHOOK, &self.program).arguments([case]).env("TEST_TOOL", &self.tool)
    }
}
