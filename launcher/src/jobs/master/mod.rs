//! The master pod of a job. It hosts the library's [`Master`], and carries out what the [`controller`] decides.

mod controller;
mod pod;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam::channel::{Receiver, unbounded};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::api::{DeleteParams, ListParams};
use sirtaki::Config;
use sirtaki::training::{Event, Limits, Master};

use self::controller::{Action, Controller, Seen};
use super::record::{Plan, Progress, Term, Wanted};
use super::slots::{pod_of, worker_names};
use super::{Job, Kind, OUTAGE, POLL_PERIOD, create, unless};
use crate::cluster::Cluster;
use crate::pods::{INDEX_LABEL, JOB_LABEL};
use crate::run::console::say;

pub const MASTER_COMMAND: &str = "master-pod";
pub const MASTER_PORT: u16 = 29400;

/// The exit code of a master that another may follow. After an error, whose code is 1, none does.
const TRY_AGAIN: u8 = 75;

/// Lost workers are noticed through their connections, so a large job can spare the API server and list less often.
const PAUSE_FOR_EACH_POD: Duration = Duration::from_millis(5);
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

/// The whole life of the master pod `pod` of the job `name`.
pub async fn serve(name: &str, pod: &str, ip: IpAddr) -> Result<u8> {
    let (cluster, started) = (Cluster::connect(None).await?, Instant::now());
    // Its Service and its rights are made after the Job.
    let (job, owner, term) = loop {
        match take_office(&cluster, name).await {
            Ok(office) => break office,
            Err(error) if started.elapsed() > OUTAGE => {
                say(format_args!("{error:#}"));
                return Ok(TRY_AGAIN);
            }
            Err(_) => tokio::time::sleep(POLL_PERIOD).await,
        }
    };
    let (plan, earlier) = (job.read::<Plan>()?, job.read_if_there::<Progress>()?.unwrap_or_default());
    let mut limits = Limits::new(plan.workers.start() * plan.slots, plan.workers.end() * plan.slots);
    (limits.timeout, limits.resets) = (plan.timeout, plan.resets);
    let (address, (sender, events)) = (SocketAddr::new(ip, MASTER_PORT), unbounded());
    let master = Master::bind(address, limits, &Config::from_env()?, move |event| _ = sender.send(event))?;
    say(format_args!("master {} of the job {name} listens on {address}", term.0));

    let controller = Controller::new(name, term.0, plan.servers);
    let progress = Progress { master: pod.to_owned(), ..Progress::default() };
    let (master, published) = (Some(master), None);
    let mut office =
        Office { cluster, job, owner, term, plan, address, master, events, controller, progress, published };
    if let Some(outcome) = earlier.outcome {
        office.end(outcome);
        office.progress.training = earlier.training;
    }
    office.run().await
}

async fn take_office(cluster: &Cluster, name: &str) -> Result<(Job, OwnerReference, Term)> {
    let job = Job { kind: Kind::Job, object: cluster.ask("get the job", Kind::Job.api(cluster).get(name)).await? };
    // `kubectl drain` refuses pods without a controller, and the Job's would disown those that it did not make.
    let service = cluster.ask("get the Service", cluster.api::<Service>().get(name)).await?;
    let owner = OwnerReference { controller: Some(true), ..service.owner_ref(&()).context("the Service has no uid")? };
    let term = Term(job.read_if_there::<Term>()?.unwrap_or_default().0 + 1);
    job.write(cluster, &term).await?;
    Ok((job, owner, term))
}

struct Office {
    cluster: Cluster,
    job: Job,
    owner: OwnerReference,
    term: Term,
    plan: Plan,
    address: SocketAddr,
    /// `None` once the job has ended, which ends the workers that are left.
    master: Option<Master>,
    events: Receiver<Event>,
    controller: Controller,
    progress: Progress,
    published: Option<(Progress, Instant)>,
}

/// What to do after a round.
enum Next {
    Pause(Duration),
    Finish,
    Resign,
}

impl Office {
    /// Training goes on while the API server is away, however long that is.
    async fn run(&mut self) -> Result<u8> {
        let mut trouble = None;
        loop {
            self.hear();
            let round = self.round().await.map_err(|error| format!("{error:#}"));
            round.as_ref().err().filter(|&error| trouble.as_ref() != Some(error)).into_iter().for_each(say);
            trouble = round.as_ref().err().cloned();
            match round.unwrap_or(Next::Pause(POLL_PERIOD)) {
                Next::Pause(pause) => tokio::time::sleep(pause).await,
                Next::Finish => break,
                Next::Resign => {
                    say("the job is being deleted, or has another master");
                    return Ok(TRY_AGAIN);
                }
            }
        }
        self.progress.outcome.take().context("the job has no outcome")?.map(|()| 0).map_err(|cause| anyhow!(cause))
    }

    fn hear(&mut self) {
        while let Some(event) = self.master.as_ref().and_then(|_| self.events.try_recv().ok()) {
            match &event {
                Event::Report(line) => _ = writeln!(io::stdout(), "{line}"),
                // It is this command's error.
                Event::Ended(Err(_)) => {}
                _ => say(&event),
            }
            match event {
                Event::Lost { worker, .. } => self.controller.lost(pod_of(&worker), Instant::now()),
                Event::Left { worker } => self.controller.left(pod_of(&worker)),
                Event::Finishing => self.controller.finishing(),
                Event::Ended(outcome) => self.end(outcome.map_err(|error| error.to_string())),
                _ => {}
            }
        }
    }

    fn end(&mut self, outcome: Result<(), String>) {
        if let Some(master) = self.master.take() {
            (self.progress.training, self.progress.outcome) = (master.status(), Some(outcome));
            self.controller.ended(Instant::now());
        }
    }

    async fn round(&mut self) -> Result<Next> {
        let Some(job) = self.job.refreshed(&self.cluster).await? else { return Ok(Next::Resign) };
        if job.object.metadata.deletion_timestamp.is_some() || job.read::<Term>()? != self.term {
            return Ok(Next::Resign);
        }
        let (api, name) = (self.cluster.api::<Pod>(), job.name());
        let own = ListParams::default().labels(&format!("{JOB_LABEL}={name},{INDEX_LABEL}"));
        let mut pods = self.cluster.ask("list the pods", api.list(&own)).await?.items;
        pods.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
        let seen: Vec<Seen> = pods.iter().filter_map(|pod| pod::seen(pod, &self.owner)).collect();

        let Wanted(workers) = job.read()?;
        let workers = workers.clamp(*self.plan.workers.start(), *self.plan.workers.end());
        self.hear();
        for action in self.controller.step(&seen, workers, Instant::now()) {
            if let Err(error) = self.act(action, &pods).await {
                say(format_args!("{error:#}"));
            }
        }
        self.publish().await?;
        let pause = POLL_PERIOD + PAUSE_FOR_EACH_POD * seen.len() as u32;
        Ok(if self.controller.is_done(&seen) { Next::Finish } else { Next::Pause(pause) })
    }

    async fn act(&mut self, action: Action, pods: &[Pod]) -> Result<()> {
        let tell = |pod: &str, message: &dyn Fn(&Master, &str)| {
            for worker in worker_names(pod, self.plan.slots) {
                self.master.iter().for_each(|master| message(master, &worker));
            }
        };
        match action {
            Action::Expect(pod) => tell(&pod, &Master::expect),
            Action::Dismiss(pod) => tell(&pod, &Master::dismiss),
            Action::ReportExit(pod, exit) => {
                pod::problem(pods, &pod).into_iter().for_each(|problem| say(format_args!("pod {pod}: {problem}")));
                tell(&pod, &|master, worker| master.report_exit(worker, exit));
            }
            Action::Fail(pod) => {
                self.end(Err(format!("the server {pod} has ended: {}", pod::problem(pods, &pod).unwrap_or_default())));
            }
            Action::Create(name, id) => {
                let made = create(&self.cluster, &pod::new(&self.plan, &name, id, &self.owner, self.address)).await;
                self.progress.refusal = made.err().map(|error| format!("{error:#}"));
                ensure!(self.progress.refusal.is_none(), self.progress.refusal.clone().unwrap_or_default());
                say(format_args!("made the pod {name}"));
            }
            Action::Delete(name) => {
                let (api, gracefully) = (self.cluster.api::<Pod>(), DeleteParams::default());
                self.cluster.ask("delete a pod", unless(&[404], api.delete(&name, &gracefully))).await?;
                say(format_args!("deleted the pod {name}"));
            }
        }
        Ok(())
    }

    async fn publish(&mut self) -> Result<()> {
        self.master.iter().for_each(|master| self.progress.training = master.status());
        let is_due = |at: &Instant| at.elapsed() >= PROGRESS_PERIOD || self.progress.outcome.is_some();
        if self.published.as_ref().is_none_or(|(progress, at)| *progress != self.progress && is_due(at)) {
            self.job.write(&self.cluster, &self.progress).await?;
            self.published = Some((self.progress.clone(), Instant::now()));
        }
        Ok(())
    }
}
