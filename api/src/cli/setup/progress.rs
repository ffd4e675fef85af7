//! Shows that a long step is moving: a spinner on a terminal, an occasional line anywhere else.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use embercell_images::recipe::Runner;
use embercell_sys::error::IoContext;
use embercell_sys::files::make_private_folder;
use embercell_types::text::printable;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

const LINE_EVERY: Duration = Duration::from_secs(30);
const LINES_ON_FAILURE: usize = 15;

pub struct Step {
    spinner: ProgressBar,
    assets_dir: PathBuf,
}

impl Step {
    pub fn start(title: &str, assets_dir: &Path) -> Self {
        eprintln!("{title}");
        let style = ProgressStyle::with_template("  {spinner} {elapsed:>3} {wide_msg}");
        let spinner =
            ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        spinner.enable_steady_tick(Duration::from_millis(120));
        Self { spinner, assets_dir: assets_dir.to_owned() }
    }

    /// Shows a build, and gives it the means to run its programs.
    pub fn around<T>(
        title: &str,
        assets_dir: &Path,
        build: impl FnOnce(Runner) -> io::Result<T>,
    ) -> io::Result<T> {
        make_private_folder(assets_dir)?;
        let step = Self::start(title, assets_dir);
        let built = build(&|command| step.run(command))?;
        step.finish();
        Ok(built)
    }

    pub fn show(&self, message: String) {
        self.spinner.set_message(message);
    }

    /// Runs a program with its output in `setup.log`, and quotes the end of that if it fails.
    fn run(&self, command: &mut Command) -> io::Result<()> {
        let log_path = self.assets_dir.join("setup.log");
        let program = PathBuf::from(command.get_program());
        let mut log = File::options().create(true).append(true).open(&log_path).at("open", &log_path)?;
        let (output, input) = io::pipe()?;
        // Under `make`, these would steer the kernel's build.
        command.env_remove("MAKEFLAGS").env_remove("MAKELEVEL");
        let mut child = command
            .stdin(Stdio::null())
            .stderr(input.try_clone()?)
            .stdout(input)
            .spawn()
            .at("run", &program)?;
        // The command holds the pipe's other end until it is given something else.
        command.stdout(Stdio::null()).stderr(Stdio::null());

        let mut tail = VecDeque::new();
        let mut last_shown = Instant::now();
        for line in BufReader::new(output).split(b'\n') {
            let line = printable(String::from_utf8_lossy(&line?).trim(), 300);
            writeln!(log, "{line}")?;
            if self.spinner.is_hidden() && last_shown.elapsed() > LINE_EVERY {
                eprintln!("  {} s: {line}", self.spinner.elapsed().as_secs());
                last_shown = Instant::now();
            }
            self.show(line.clone());
            tail.push_back(line);
            tail.drain(..tail.len().saturating_sub(LINES_ON_FAILURE));
        }
        match child.wait()? {
            status if status.success() => Ok(()),
            status => Err(io::Error::other(format!(
                "{} failed ({status}). {} ends with:\n  {}",
                program.file_name().unwrap_or_default().display(),
                log_path.display(),
                Vec::from(tail).join("\n  "),
            ))),
        }
    }

    pub fn finish(self) {
        self.spinner.finish_and_clear();
        eprintln!("  done in {}", HumanDuration(self.spinner.elapsed()));
    }
}
