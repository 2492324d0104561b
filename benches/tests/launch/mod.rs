//! Runs one of the workspace's programs under a launcher.

use std::path::Path;
use std::process::Command;

#[derive(Debug)]
pub enum Launcher {
    /// Needs the whole workspace's tests to be built, which builds the `sirtaki` command.
    Sirtaki,
    Mpirun(String),
}

impl Launcher {
    /// With the `mpi` feature, `$MPIRUN`, which must be that of the MPI in the build. Without it, both kinds.
    pub fn mpiruns() -> Vec<Self> {
        let own = [std::env::var("MPIRUN").unwrap_or("mpirun".into())];
        let names =
            if cfg!(feature = "mpi") { own.to_vec() } else { vec!["mpirun.openmpi".into(), "mpirun.mpich".into()] };
        names.into_iter().map(Self::Mpirun).collect()
    }

    /// Standard output if the job succeeds, else standard error. With the `mpi` feature, mpirun's jobs use MPI alone.
    pub fn run(&self, ranks: usize, program: &str, arguments: &str) -> Result<String, String> {
        let mut command = with_deadline();
        match self {
            Self::Sirtaki => command.arg(Path::new(program).with_file_name("sirtaki")).arg("run"),
            Self::Mpirun(name) => {
                command.arg(name).env("SIRTAKI_TRANSPORT", if cfg!(feature = "mpi") { "mpi" } else { "auto" })
            }
        };
        finish(command.args(["-np", &ranks.to_string(), program]), arguments)
    }
}

pub fn alone(program: &str, arguments: &str) -> Result<String, String> {
    finish(with_deadline().arg(program), arguments)
}

fn with_deadline() -> Command {
    let mut command = Command::new("timeout");
    command.arg("300");
    command
}

fn finish(command: &mut Command, arguments: &str) -> Result<String, String> {
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(format!("{}: {}", output.status, text(&output.stderr)))
    }
}
