//! Measures a parameter server in a process of its own, and prints each figure beside its target.
//!
//! Arguments choose among `push` and `table`; the last needs 3 GB of memory and as much disk.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sirtaki::training::parameter_server::{
    Adam, Client, Embedding, Gradient, Init, Model, Optimizer, Server, Settings, Sgd,
};
use sirtaki::{Buffer, Config, Token};
use sirtaki_bench::workload;

const ROLE: &str = "PARAMETER_SERVER_ROLE";
const ROUNDS: usize = 31;
const ROWS: u64 = 10_000_000;
const WIDTH: usize = 64;
const ROWS_IN_PUSH: u64 = 10_000;

/// A copy of this program that listens at `address`.
struct Helper {
    child: Child,
    address: String,
}

impl Helper {
    fn start(role: &str, variables: &[(&str, &str)]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(ROLE, role).envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let address =
            BufReader::new(child.stdout.take().context("no pipe")?).lines().next().context("no address")??;
        Ok(Self { child, address })
    }

    fn server(checkpoint_dir: &str) -> Result<(Self, Client)> {
        let (mut config, token) = (Config::default(), Token::generate()?);
        let place = [("SIRTAKI_SERVERS", "127.0.0.1:0"), ("SIRTAKI_CHECKPOINT_DIR", checkpoint_dir)];
        let helper = Self::start("server", &[place[0], place[1], ("SIRTAKI_TOKEN", token.expose())])?;
        (config.servers, config.token) = (vec![helper.address.clone()], Some(token));
        Ok((helper, Client::new(config)?))
    }

    /// The most memory that it has had.
    fn peak_bytes(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.context("no VmHWM")?.trim().parse::<f64>()? * 1024.0)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn main() -> Result<()> {
    match std::env::var(ROLE).as_deref() {
        Ok("server") => return serve(),
        Ok(bytes) => return echo(bytes.parse()?),
        Err(_) => {}
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wants = |name: &str| chosen.is_empty() || chosen.iter().any(|it| it == name);
    if wants("push") {
        let mut momentum = Sgd::new(0.1);
        momentum.momentum = 0.9;
        push("SGD", Sgd::new(0.1).into())?;
        push("momentum", momentum.into())?;
        push("Adam", Adam::new(0.001).into())?;
    }
    if wants("table") {
        table()?;
    }
    Ok(())
}

/// At each line of input it writes a checkpoint and stops.
fn serve() -> Result<()> {
    let server = Server::start(&Config::from_env()?, Some(0), Settings::default(), drop)?;
    println!("{}", server.address());
    for _ in std::io::stdin().lines() {
        server.stop();
        server.wait()?;
    }
    Ok(())
}

/// Takes in `bytes` and sends them back, again and again.
fn echo(bytes: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    let (mut stream, mut buffer) = (listener.accept()?.0, vec![1; bytes]);
    stream.set_nodelay(true)?;
    while stream.read_exact(&mut buffer).is_ok() {
        stream.write_all(&buffer)?;
    }
    Ok(())
}

/// The two take turns, so that both meet the same machine.
fn push(name: &str, optimizer: Optimizer) -> Result<()> {
    let tensors = workload::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads/resnet50.tsv"))?;
    let mut model = Model::new(optimizer);
    tensors.iter().try_for_each(|(name, len)| model.add_variable(name, &[*len], 0))?;
    let filled = |value: f32| tensors.iter().map(|(name, len)| (name, vec![value; *len])).collect::<Vec<_>>();
    let (mut weights, gradients) = (filled(1.0), filled(0.01));
    let gradients = gradients.iter().map(|(name, values)| Gradient::dense(name, values));
    let gradients = gradients.collect::<Result<Vec<_>, _>>()?;
    let (_server, mut client) = Helper::server("")?;
    client.declare(model, &mut weights)?;

    let bytes = tensors.iter().map(|(_, len)| len * size_of::<f32>()).sum::<usize>();
    let (echo, sent, mut received) = (Helper::start(&bytes.to_string(), &[])?, vec![1; bytes], vec![2; bytes]);
    let mut stream = TcpStream::connect(&echo.address)?;
    stream.set_nodelay(true)?;

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        client.push(&gradients, &mut weights)?;
        let middle = Instant::now();
        stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received))?;
        times[0].push(middle - start);
        times[1].push(middle.elapsed());
    }
    let first = weights[0].1[0];
    ensure!(first < 1.0 && weights.iter().flat_map(|(_, it)| it).all(|&it| it == first), "a wrong weight");
    let [ours, plain]: [Duration; 2] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!(
        "push and pull of ResNet-50 with {name}: {ours:.1?}, plain TCP {plain:.1?} ({:.1} GB/s): {:.0}% (target: 70%)",
        2e-9 * bytes as f64 / plain.as_secs_f64(),
        100.0 * plain.div_duration_f64(ours)
    );
    Ok(())
}

fn table() -> Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let start = || {
        let ((server, mut client), mut model) =
            (Helper::server(&folder.path().to_string_lossy())?, Model::new(Sgd::new(1.0)));
        model.add_table("table", Embedding::new(WIDTH, Init::uniform(0.0)))?;
        client.declare(model, &mut no_weights())?;
        anyhow::Ok((server, client))
    };
    let ids = |first: u64| Vec::from_iter((first..first + ROWS_IN_PUSH).map(|row| row * 1_000_003));
    let times_raw =
        |server: &Helper| anyhow::Ok(server.peak_bytes()? / (ROWS as usize * WIDTH * size_of::<f32>()) as f64);
    let ((mut server, mut client), mut rows) = (start()?, vec![-1f32; ROWS_IN_PUSH as usize * WIDTH]);
    let began = Instant::now();
    for first in (0..ROWS).step_by(ROWS_IN_PUSH as usize) {
        client.push(&[Gradient::rows("table", &ids(first), &rows)?], &mut no_weights())?;
    }
    let (speed, grown) = (1e-6 * ROWS as f64 / began.elapsed().as_secs_f64(), times_raw(&server)?);
    println!(
        "{ROWS} rows of {WIDTH} floats: {grown:.2} times their size at the peak (target: 1.3), {speed:.1} million made a second"
    );

    // The next server waits for this one's checkpoint.
    writeln!(server.child.stdin.as_mut().context("no pipe")?)?;
    let (resumed, mut client) = start()?;
    client.lookup("table", &ids(ROWS - ROWS_IN_PUSH), &mut rows)?;
    ensure!(rows.iter().all(|&element| element == 1.0), "a wrong row");
    println!(
        "writing their checkpoint: {:.2} times; resuming from it: {:.2} times",
        times_raw(&server)?,
        times_raw(&resumed)?
    );
    Ok(())
}

fn no_weights() -> [(&'static str, impl Buffer); 0] {
    [("", [0f32]); 0]
}
