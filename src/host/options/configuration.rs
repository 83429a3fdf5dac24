//! Validates a [`Spec`] against a plugin's [`Definition`].

use std::hash::BuildHasher;
use std::sync::Arc;

use super::value::{OptionValue, make_path_absolute};
use crate::abi;
use crate::chain::DispatchFilter;
use crate::host::output::claim::check_output;
use crate::host::output::file::OutputFile;
use crate::host::output::name::{OutputName, WriterProcess, make_template_absolute};
use crate::host::{Definition, Error, RunStart, Spec};

/// A plugin with validated options, ready to start.
#[derive(Clone)]
pub struct Configuration {
    pub(crate) definition: Definition,
    /// The value of each of `definition.options()`, in that order.
    option_values: Vec<Option<OptionValue>>,
    spec: Spec,
}

impl Configuration {
    /// Finds the plugin that `spec` names, and checks its options.
    pub fn resolve(spec: &Spec, shipped: &[Definition]) -> Result<Self, Error> {
        let (definition, plugin) = Self::find(&spec.plugin, shipped)?;
        Self::new(definition, Spec { plugin, ..spec.clone() })
    }

    /// Finds a plugin in `shipped`, or loads it if `name` contains a `/` or ends in `.so`. Also
    /// returns its canonical name or absolute path, which is valid in any process.
    pub fn find(name: &str, shipped: &[Definition]) -> Result<(Definition, String), Error> {
        if name.contains('/') || name.ends_with(".so") {
            let path = make_path_absolute(name)
                .map_err(|cause| Error::Library { path: name.into(), cause: cause.to_string() })?;
            return Ok((Definition::load(path.as_ref())?, path));
        }
        let definition = shipped.iter().find(|plugin| plugin.name().eq_ignore_ascii_case(name));
        let definition = definition.ok_or_else(|| Error::UnknownPlugin {
            name: name.into(),
            choices: shipped.iter().map(Definition::name).collect::<Vec<_>>().join(", "),
        })?;
        Ok((definition.clone(), definition.name().into()))
    }

    /// Validates `options`, which is `key=value,…`, against `definition`.
    pub fn parse(definition: Definition, options: &str) -> Result<Self, Error> {
        let spec = Spec::parse_list(&format!("plugin:{options}"))?.swap_remove(0);
        Self::new(definition.clone(), Spec { plugin: definition.name().into(), ..spec })
    }

    /// Redirects the output to `/dev/null`.
    pub fn with_output_discarded(self) -> Self {
        let mut spec = self.spec.clone();
        if self.definition.raw().needs & abi::NEEDS_OUTPUT != 0 {
            spec.options.retain(|(key, _)| key != "out");
            spec.options.push(("out".into(), Some("/dev/null".into())));
        }
        Self::new(self.definition.clone(), spec).unwrap_or(self)
    }

    fn new(definition: Definition, mut spec: Spec) -> Result<Self, Error> {
        let (plugin, options) = (definition.name(), definition.options());
        let bad_option =
            |key: &str, cause| Error::BadOption { plugin: plugin.into(), key: key.into(), cause };
        let mut option_values: Vec<Option<OptionValue>> = vec![None; options.len()];
        if let Some(default) = definition.default_output()
            && spec.options.iter().all(|(key, _)| key != "out")
        {
            // Add the default to `spec`, so that it is made absolute before the application can
            // change its working directory.
            spec.options.push(("out".into(), Some(default.into())));
        }
        // Validate keys first: an unknown key may be the rest of a value with an unquoted comma.
        let find_index = |(key, text): &(String, Option<String>)| {
            let index = options.iter().position(|option| option.name == *key);
            index.ok_or_else(|| create_unknown_option_error(&definition, key, text.is_none()))
        };
        let indices = spec.options.iter().map(find_index).collect::<Result<Vec<_>, _>>()?;
        for ((key, text), index) in spec.options.iter_mut().zip(indices) {
            if let Some(path) = text.as_mut().filter(|path| !path.is_empty())
                && key == "out"
                && definition.has_output()
            {
                *path = make_template_absolute(path)
                    .map_err(|cause| bad_option(key, cause.to_string()))?;
            }
            let value = options[index]
                .kind
                .parse(text.as_deref())
                .map_err(|cause| bad_option(key, cause.to_string()))?;
            *text = Some(value.text().into());
            if option_values[index].replace(value).is_some() {
                return Err(bad_option(key, "it is given twice".into()));
            }
        }
        for (option, value) in options.iter().zip(&mut option_values) {
            if let (None, Some(default)) = (&value, &option.default) {
                let default = option.kind.parse(Some(default));
                *value = Some(default.map_err(|cause| {
                    bad_option(&option.name, format!("invalid default: {cause}"))
                })?);
            }
        }
        let configuration = Self { definition: definition.clone(), option_values, spec };
        for (key, minimum) in [("skip", 0), ("count", 0), ("agent", 0), ("every", 1)] {
            if let Some(number) =
                configuration.get_integer_option(key).filter(|&number| number < minimum)
            {
                return Err(bad_option(key, format!("{number} is below {minimum}")));
            }
        }
        Ok(configuration)
    }

    /// The plugin's definition.
    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// The `NEEDS_` constants of the plugin and its filter.
    pub fn needs(&self) -> u64 {
        self.definition.raw().needs
            | self.get_option_value("kernel").flatten().map_or(0, |_| abi::NEEDS_KERNELS)
    }

    fn get_integer_option(&self, name: &str) -> Option<i64> {
        self.get_option_value(name).flatten().map(|value| value.number)
    }

    pub(crate) fn get_agent_index(&self) -> Option<i64> {
        self.get_integer_option("agent")
    }

    /// `None` if the plugin gets every packet.
    pub(crate) fn create_filter(&self) -> Option<Arc<DispatchFilter>> {
        let kernel_pattern =
            self.get_option_value("kernel").flatten().and_then(|value| value.pattern.clone());
        let [skip, every, count] = ["skip", "every", "count"]
            .map(|name| self.get_integer_option(name).map(i64::cast_unsigned));
        (kernel_pattern.is_some() || skip.or(every).or(count).is_some()).then(|| {
            let (skip, every, count) =
                (skip.unwrap_or(0), every.unwrap_or(1), count.unwrap_or(u64::MAX));
            Arc::new(DispatchFilter {
                kernel_pattern,
                skip,
                every,
                count,
                match_count: 0.into(),
                has_matched: false.into(),
            })
        })
    }

    /// The same plugin and options, with absolute paths, for another process to read.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Checks that the plugin's output is writable, and modifies no file. Returns the
    /// `AQLHOOK_OUTPUTS` field that gives the run's start time to its processes.
    pub fn check_output(&self) -> Result<Option<String>, Error> {
        Ok(match self.with_output_name(check_output)? {
            Some(RunStart::At(start)) => Some(format!("{}{start}", self.get_output_key())),
            _ => None,
        })
    }

    /// Returns the run's start. `fields` are the space-separated results of [`Self::check_output`].
    pub fn get_run_start(&self, fields: &str) -> RunStart {
        let key = self.get_output_key();
        let start = fields.split(' ').find_map(|field| field.strip_prefix(&key)?.parse().ok());
        start
            .or_else(crate::host::run::process::find_run_start_time)
            .map_or(RunStart::Standalone, RunStart::At)
    }

    fn get_output_key(&self) -> String {
        format!("{:x}=", rustc_hash::FxBuildHasher.hash_one(self.get_output_template()))
    }

    fn get_output_template(&self) -> Option<&str> {
        self.get_option_value("out")
            .flatten()
            .filter(|_| self.definition.has_output())
            .map(OptionValue::text)
    }

    pub(crate) fn open_output(&self, run_start: RunStart) -> Result<OutputFile, Error> {
        let file =
            self.with_output_name(|name, writer| OutputFile::new(name, writer, run_start))?;
        let template = self.get_output_template();
        if self.definition.has_output() {
            tracing::debug!(
                plugin = self.definition.name(),
                template,
                is_stderr = template.is_none(),
                ?run_start,
                "opened output"
            );
        }
        Ok(file.unwrap_or_else(OutputFile::stderr))
    }

    fn with_output_name<T>(
        &self,
        open: impl FnOnce(&OutputName, &WriterProcess) -> std::io::Result<T>,
    ) -> Result<Option<T>, Error> {
        let Some(template) = self.get_output_template() else { return Ok(None) };
        let writer = WriterProcess::get_current();
        let name = OutputName::new(template, &writer).expect("`Self::new` validated the template");
        open(&name, &writer).map(Some).map_err(|cause| Error::Output {
            plugin: self.definition.name().into(),
            path: name.path,
            cause,
        })
    }

    /// `None` if the plugin has no option `name`, and `Some(None)` if the option has no value.
    pub(crate) fn get_option_value(&self, name: &str) -> Option<Option<&OptionValue>> {
        let index = self
            .definition
            .options()
            .iter()
            .position(|option| option.name.eq_ignore_ascii_case(name))?;
        Some(self.option_values[index].as_ref())
    }
}

fn create_unknown_option_error(
    definition: &Definition,
    key: &str,
    may_be_value_fragment: bool,
) -> Error {
    let options: Vec<String> = definition
        .options()
        .iter()
        .map(|option| format!("{}={}", option.name, option.kind.placeholder()))
        .collect();
    let hint = if may_be_value_fragment { " (quote a value that holds a comma)" } else { "" };
    let choices = format!("the choices are: {}{hint}", options.join(", "));
    Error::UnknownOption { plugin: definition.name().into(), key: key.into(), choices }
}
