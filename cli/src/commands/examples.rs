//! The examples at the end of each `--help` text.

pub const PROGRAM: &str = "\
Examples:
  aqlhook doctor                             # Check this machine
  aqlhook plugins                            # List the built-in plugins
  aqlhook run -p trace -- ./app              # Record each kernel's GPU time
  aqlhook report aqlhook.pftrace             # Summarize that trace
  aqlhook run --virtual-gpu -p log -- ./app  # Print each packet, without a GPU
  aqlhook new mine                           # Create your own plugin

`aqlhook COMMAND --help` has the options and examples of each command.";

pub const RUN: &str = "\
Examples:
  aqlhook run -p trace -- ./app                        # Write kernel times to aqlhook.pftrace
  aqlhook run -p log:out=packets.txt -- ./app          # Pass an option to a plugin
  aqlhook run -p validate -p watchdog -- ./app         # Chain two plugins
  aqlhook run -p ./libmine.so -- ./app                 # Load your own plugin
  aqlhook run --virtual-gpu -p log -- ./app            # Run on a machine without a GPU
  aqlhook run --error-exitcode 3 -p validate -- ./app  # Exit with 3 after a finding

`aqlhook plugins` lists the plugins, and `aqlhook plugins NAME` lists one plugin's options.";

pub const REPORT: &str = "\
Examples:
  aqlhook run -p trace -- ./app                     # Record aqlhook.pftrace
  aqlhook report aqlhook.pftrace                    # Print a table of its kernels
  aqlhook report --format csv aqlhook.pftrace       # Print the table as CSV
  aqlhook report --merge all.pftrace aqlhook*.pftrace  # Merge the traces of several processes";

pub const CTL: &str = "\
Examples:
  aqlhook run --paused -p trace -- ./app &  # Start a program with its plugins disabled
  aqlhook ctl $! list                       # Print each plugin's state
  aqlhook ctl $! enable trace               # Start tracing
  aqlhook ctl $! disable                    # Disable all plugins";

pub const DUMP: &str = "\
Examples:
  aqlhook run -p capture -- ./app             # Record aqlhook.aqlcap
  aqlhook dump aqlhook.aqlcap                 # Print its records
  aqlhook dump --format jsonl aqlhook.aqlcap  # Print one JSON object per record";

pub const REPLAY: &str = "\
Examples:
  aqlhook run -p capture -- ./app                # Record aqlhook.aqlcap
  aqlhook replay aqlhook.aqlcap -p trace         # Convert the capture to a trace
  aqlhook replay aqlhook.aqlcap -p ./libmine.so  # Test your own plugin on the capture

The exit status is 1 if a plugin fails or a queue stops, and 2 for an invalid option or file.";

pub const CHECK: &str = "\
Examples:
  aqlhook check ./libmine.so           # Test a plugin with the default seeds
  aqlhook check --seed 7 ./libmine.so  # Repeat one seed

The exit status is 1 if the plugin violates a rule.";

pub const PLUGINS: &str = "\
Examples:
  aqlhook plugins               # List the built-in plugins
  aqlhook plugins trace         # Print the options of `trace`
  aqlhook plugins ./libmine.so  # Describe your own plugin";

pub const NEW: &str = "\
Examples:
  aqlhook new mine           # Create a Rust project in ./mine
  aqlhook new --lang c mine  # Create a C project with a Makefile";

pub const LIB_PATH: &str = "\
Examples:
  HSA_TOOLS_LIB=$(aqlhook lib-path) AQLHOOK_PLUGINS=trace ./app  # Trace without `aqlhook run`";

pub const DOCTOR: &str = "\
Examples:
  aqlhook doctor                # Check ROCm and each GPU
  aqlhook doctor --virtual-gpu  # Check ROCm on a machine without a GPU

The exit status is 1 if a check fails.";

pub const COMPLETIONS: &str = "\
Examples:
  source <(aqlhook completions bash)  # Enable completion in the current shell";

pub const MAN: &str = "\
Examples:
  aqlhook man | man -l -               # Read the main page
  aqlhook man ~/.local/share/man/man1  # Install all pages";
