//! Small jobs that together use every kind of link. Each checks its results, and gives the errors that it has met.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use sirtaki::internals::{Exit, Limits, Master};
use sirtaki::training::parameter_server::{Client, Gradient, Model, Server, Settings, Sgd};
use sirtaki::training::{Elastic, Snapshot, State};
use sirtaki::{Communicator, Config, Error, Op, Rendezvous, Result, Token, World};

pub const NAME: &str = "layer.weight";
const RANKS: usize = 3;
/// Within one record, and over several.
const LENS: [usize; 3] = [8, 30_000, 8];

pub struct Report {
    pub errors: Vec<Error>,
    pub token: String,
}

pub type Job = fn(SocketAddr, Config) -> Report;

pub fn values(factor: usize, len: usize) -> Vec<f32> {
    (0..len).map(|at| (factor * (100 + at)) as f32).collect()
}

fn on_threads(rank: impl Fn(usize) -> Result<()> + Sync) -> Vec<Error> {
    std::thread::scope(|scope| {
        let rank = &rank;
        let threads: Vec<_> = (0..RANKS).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap().err()).collect()
    })
}

fn on_own_host(index: usize, mut config: Config) -> Config {
    config.host_id = Some(index.to_string());
    config
}

fn on_ranks(place: SocketAddr, config: Config, rank: impl Fn(Config) -> Result<()> + Sync) -> Report {
    let rendezvous = Rendezvous::bind(place, RANKS).unwrap();
    let errors = on_threads(|index| rank(on_own_host(index, rendezvous.configure(index, config.clone()))));
    Report { errors, token: rendezvous.configure(0, config).token.unwrap().expose().into() }
}

fn sum(world: &World, len: usize) -> Result<()> {
    let total = world.allreduce(NAME, values(1 + world.rank(), len), Op::Sum)?.wait()?;
    assert!(total == values((1..=world.size()).sum(), len), "a wrong sum");
    Ok(())
}

/// Rendezvous, health, negotiation, data, messages and the timeline.
pub fn world(place: SocketAddr, mut config: Config) -> Report {
    let folder = tempfile::tempdir().unwrap();
    config.timeline = Some(folder.path().join("timeline.json"));
    on_ranks(place, config, |config| {
        let world = World::new(config)?;
        let (rank, before) = (world.rank(), (world.rank() + RANKS - 1) % RANKS);
        for len in LENS {
            sum(&world, len)?;
            let sending = world.send(values(1 + rank, len), (rank + 1) % RANKS, 0)?;
            let received = world.recv(vec![0f32; len], Some(before), 0)?.wait()?;
            assert!(received.0 == values(1 + before, len), "a wrong message");
            sending.wait()?;
        }
        Ok(())
    })
}

pub fn in_order(place: SocketAddr, config: Config) -> Report {
    on_ranks(place, config, |config| {
        let mut comm = Communicator::new(config)?;
        LENS.into_iter().try_for_each(|len| {
            let mut total = values(1 + comm.rank(), len);
            comm.allreduce(&mut total, Op::Sum)?;
            assert!(total == values(6, len), "a wrong sum");
            Ok(())
        })
    })
}

struct Steps(usize);

impl State for Steps {
    fn save(&self, into: &mut Snapshot) -> Result<()> {
        into.insert_value("steps", &self.0)
    }

    fn load(&mut self, from: &Snapshot) -> Result<()> {
        from.value("steps").map(|steps| self.0 = steps)
    }
}

/// The master's links too. It must finish, though a worker may be lost.
pub fn elastic(place: SocketAddr, config: Config) -> Report {
    let master = Master::bind(place, Limits::new(1, RANKS), &config, drop).unwrap();
    let (names, met) = (["a", "b", "c"], Mutex::new(Vec::new()));
    names.iter().for_each(|name| master.expect(name));
    let lost = on_threads(|index| {
        let (config, mut steps) = (on_own_host(index, master.configure(names[index], index, config.clone())), Steps(0));
        let outcome = Elastic::new(config).and_then(|elastic| {
            elastic.run(&mut steps, |generation, steps| {
                while let Some(&len) = LENS.get(steps.0) {
                    sum(&generation.world(), len).inspect_err(|error| met.lock().unwrap().push(error.clone()))?;
                    steps.0 += 1;
                    generation.commit(steps)?;
                }
                Ok::<_, Error>(())
            })
        });
        master.report_exit(names[index], if outcome.is_ok() { Exit::Success } else { Exit::Killed });
        assert!(!matches!(outcome, Ok(Some(()))) || steps.0 == LENS.len());
        outcome.map(drop)
    });
    assert!(lost.len() < RANKS, "the job has not gone on: {lost:#?}");
    let token = master.configure("", 0, config).token.unwrap().expose().into();
    Report { errors: [met.into_inner().unwrap(), lost].concat(), token }
}

/// The links of a worker and between servers. They are made again, so it must finish, if need be from a checkpoint.
pub fn servers(place: SocketAddr, mut config: Config) -> Report {
    let token = Token::generate().unwrap();
    (config.servers, config.token) = (vec![place.to_string(); 2], Some(token.clone()));
    let folder = tempfile::tempdir().unwrap();
    (config.start_timeout, config.checkpoint_dir) = (Duration::from_secs(60), Some(folder.path().into()));
    let start = |index| {
        let server = Server::start(&config, Some(index), Settings::default(), drop).unwrap();
        config.servers[index] = server.address().to_string();
        server
    };
    let _servers = [0, 1].map(start);
    let (mut client, mut weights) = (Client::new(config).unwrap(), [(NAME, values(9, LENS[1]))]);
    let mut model = Model::new(Sgd::new(1.0));
    model.add_variable(NAME, &[LENS[1]], 0).unwrap();
    client.declare(model, &mut weights).unwrap();
    let gradient = values(1, LENS[1]);
    while client.step() < 3 {
        client.push(&[Gradient::dense(NAME, &gradient).unwrap()], &mut weights).unwrap();
        assert!(weights[0].1 == values(9 - client.step() as usize, LENS[1]), "wrong weights");
    }
    Report { errors: Vec::new(), token: token.expose().into() }
}
