//! How a job is doing, and why if it is not running.

use std::fmt;

use anyhow::Result;
use kube::ResourceExt;
use serde_json::Value;

use super::{Job, Kind};
use crate::cluster::Cluster;
use crate::pods::{Pod, Query};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Pending,
    Running,
    Suspended,
    Deleting,
    Succeeded,
    Failed,
}

#[derive(PartialEq)]
pub struct Status {
    pub name: String,
    pub kind: &'static str,
    pub state: State,
    pub ready: usize,
    pub workers: usize,
    /// What holds back the job as a whole.
    cause: Option<String>,
    /// Each pod's name and state.
    pods: Vec<(String, String)>,
}

impl Job {
    fn condition(&self, kinds: &[&str]) -> Option<&Value> {
        let conditions = self.object.data["status"]["conditions"].as_array()?;
        conditions.iter().find(|it| it["status"] == "True" && kinds.iter().any(|&kind| it["type"] == kind))
    }

    /// `None` until it has ended.
    pub(super) fn outcome(&self) -> Option<State> {
        let failed = self.condition(&["Failed"]).map(|_| State::Failed);
        failed.or(self.condition(&["Complete", "Succeeded"]).map(|_| State::Succeeded))
    }

    pub async fn status(&self, cluster: &Cluster) -> Result<Status> {
        let query = Query::new().selector(self.pod_selector().parse()?);
        let sorted = query.sort(&cluster.pods(&query).await?)?;
        let spec = &self.object.data["spec"];
        let workers = spec["parallelism"].as_u64().or(spec["mpiReplicaSpecs"]["Worker"]["replicas"].as_u64());
        let (ready, workers) = (sorted.ready.len(), workers.unwrap_or(0) as usize);
        let pods: Vec<_> = sorted.left_out.iter().map(|it| &it.pod).chain(&sorted.ready).collect();

        let is_under_way = |pod: &&&Pod| pod.problem().is_none_or(|problem| problem == "Completed");
        let all_pods = workers + usize::from(self.kind == Kind::MpiJob);
        let failure = self.condition(&["Failed", "FailureTarget"]);
        let state = match self.outcome() {
            _ if self.object.metadata.deletion_timestamp.is_some() => State::Deleting,
            Some(outcome) => outcome,
            None if failure.is_some() => State::Failed,
            None if spec["suspend"] == true || spec["runPolicy"]["suspend"] == true => State::Suspended,
            None if pods.iter().filter(is_under_way).count() >= all_pods => State::Running,
            None => State::Pending,
        };

        let warnings = if state == State::Pending { cluster.warnings().await } else { Default::default() };
        let cause = match (state, failure) {
            (State::Failed, Some(failure)) if failure["reason"] == "BackoffLimitExceeded" => {
                Some(format!("a pod has failed or was removed; `sirtaki logs {}` shows its output", self.name()))
            }
            (State::Failed, Some(failure)) => failure["message"].as_str().map(str::to_owned),
            (State::Suspended, _) => Some("it makes no pods until someone, or a queue, resumes it".into()),
            (State::Pending, _) if self.kind == Kind::MpiJob && self.condition(&["Created"]).is_none() => {
                let cause = "no operator has taken it up; see that Kubeflow's mpi-operator is running";
                Some(warnings.added_to(cause, self.object.uid().as_deref()))
            }
            (State::Pending, _) if pods.len() < all_pods => {
                let cause = format!("only {} of its {all_pods} pods exist", pods.len());
                Some(warnings.added_to(&cause, self.object.uid().as_deref()))
            }
            _ => None,
        };
        let describe =
            |pod: &Pod| pod.problem().map_or("Running".into(), |problem| warnings.added_to(problem, pod.uid()));
        let pods = pods.into_iter().map(|pod| (pod.name().to_owned(), describe(pod))).collect();
        Ok(Status { name: self.name(), kind: self.kind.name(), state, ready, workers, cause, pods })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, state, ready, workers, .. } = self;
        write!(f, "{name}: {state:?}")?;
        if matches!(state, State::Pending | State::Running) {
            write!(f, ", {ready} of {workers} workers are ready")?;
        }
        self.cause.iter().try_for_each(|cause| write!(f, "\n  {cause}"))?;
        self.pods.iter().try_for_each(|(pod, state)| write!(f, "\n  {pod}: {state}"))
    }
}
