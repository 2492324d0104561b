//! The pods of one namespace of a live cluster.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{self, Event};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, Config, ResourceExt};

use crate::error::{Error, Result};
use crate::hostfile::is_name;
use crate::pods::{Pod, Query, Workers};

/// How long the API server may take over one request.
const PATIENCE: Duration = Duration::from_secs(30);
const PAGE_LEN: u32 = 1000;

/// One namespace of a cluster. Its methods need a Tokio runtime.
///
/// ```no_run
/// # async fn example() -> sirtaki_launcher::Result<()> {
/// use std::time::Duration;
///
/// use sirtaki_launcher::Cluster;
/// use sirtaki_launcher::pods::{Address, Query};
///
/// let cluster = Cluster::connect(Some("ml")).await?;
/// let workers = cluster.wait(&Query::new().job("train"), 8, Duration::from_secs(600)).await?;
/// let hosts = workers.hosts(Address::Dns, None)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
    pub(crate) server: String,
}

/// Pods by name.
type Known = BTreeMap<String, Pod>;

impl Cluster {
    /// Takes the current context of the kubeconfig, or else this pod's service account. Either names a namespace, which
    /// `namespace` overrides.
    pub async fn connect(namespace: Option<&str>) -> Result<Self> {
        if let Some(name) = namespace.filter(|name| !is_name(name)) {
            return Err(Error::Input(format!("{name:?} is not the name of a namespace")));
        }
        let lacking = |error| Error::Cluster(format!("no cluster is configured; set KUBECONFIG ({error})"));
        let mut config = Config::infer().await.map_err(lacking)?;
        config.default_namespace = namespace.map_or(config.default_namespace, str::to_owned);
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let unusable =
            |error| Error::Cluster(format!("the settings for the cluster at {server} are unusable: {error}"));
        Ok(Self { client: Client::try_from(config).map_err(unusable)?, server })
    }

    /// The namespace in use.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The workers that are ready now. Fails if there are none.
    pub async fn workers(&self, query: &Query) -> Result<Workers> {
        query.clone().namespace(self.namespace()).select(&self.pods(query).await?)
    }

    /// Watches until at least `count` workers are ready. After `timeout`, the error says what each pod is stuck on.
    pub async fn wait(&self, query: &Query, count: usize, timeout: Duration) -> Result<Workers> {
        let query = &query.clone().namespace(self.namespace());
        let enough = |known: &Known| {
            let is_possible = known.values().filter(|pod| pod.problem().is_none()).count() >= count;
            let workers = is_possible.then(|| query.sort(&known.values().cloned().collect::<Vec<_>>()));
            workers.filter(|workers| !workers.as_ref().is_ok_and(|workers| workers.ready.len() < count))
        };
        // Only the first request has to succeed. An API server may restart while pods come up.
        let (mut known, mut version) = self.list(query).await?;
        let watching = async {
            loop {
                if let Some(outcome) = self.watch(query, &version, &mut known, enough).await {
                    return outcome;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                if let Ok(listed) = self.list(query).await {
                    (known, version) = listed;
                }
            }
        };
        if let Ok(outcome) = tokio::time::timeout(timeout, watching).await {
            return outcome;
        }

        let pods: Vec<_> = known.into_values().collect();
        let mut workers = query.sort(&pods)?;
        let warnings = self.warnings().await;
        for stuck in workers.left_out.iter_mut().filter(|it| it.is_stuck()) {
            stuck.reason = warnings.added_to(&stuck.reason, stuck.pod.uid());
        }
        match workers.shortfall(count, query, &pods) {
            Some(why) => Err(Error::Timeout(format!("after {}, {why}", humantime::format_duration(timeout)))),
            None => Ok(workers),
        }
    }

    /// Tells `see` the workers now and after every change, for ever. After an error it goes on trying.
    pub(crate) async fn follow(&self, query: &Query, see: impl Fn(Result<Workers>)) {
        let query = &query.clone().namespace(self.namespace());
        let tell = |known: &Known| {
            see(query.sort(&known.values().cloned().collect::<Vec<_>>()));
            None::<()>
        };
        loop {
            match self.list(query).await {
                Ok((mut known, version)) => _ = self.watch(query, &version, &mut known, tell).await,
                Err(error) => see(Err(error)),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) async fn pods(&self, query: &Query) -> Result<Vec<Pod>> {
        Ok(self.list(query).await?.0.into_values().collect())
    }

    /// Also gives the version from which to watch.
    async fn list(&self, query: &Query) -> Result<(Known, String)> {
        let (api, mut known) = (self.api::<v1::Pod>(), Known::new());
        let label_selector = query.selector.as_ref().map(ToString::to_string);
        let mut parameters = ListParams { label_selector, limit: Some(PAGE_LEN), ..ListParams::default() };
        loop {
            let page = self.ask("list the pods", api.list(&parameters)).await?;
            known.extend(page.items.into_iter().map(|pod| (pod.name_any(), Pod::new(pod))));
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok((known, page.metadata.resource_version.unwrap_or_default()));
            }
        }
    }

    /// Keeps `known` current until `outcome` has one. `None` if the watch ends first, as all do after a while.
    async fn watch<T>(
        &self,
        query: &Query,
        version: &str,
        known: &mut Known,
        outcome: impl Fn(&Known) -> Option<T>,
    ) -> Option<T> {
        if let Some(outcome) = outcome(known) {
            return Some(outcome);
        }
        let label_selector = query.selector.as_ref().map(ToString::to_string);
        let parameters = WatchParams { label_selector, ..WatchParams::default() };
        let mut bursts = pin!(self.api::<v1::Pod>().watch(&parameters, version).await.ok()?.ready_chunks(1000));
        loop {
            for event in bursts.next().await? {
                match event.ok()? {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                        _ = known.insert(pod.name_any(), Pod::new(pod))
                    }
                    WatchEvent::Deleted(pod) => _ = known.remove(&pod.name_any()),
                    WatchEvent::Bookmark(_) => {}
                    WatchEvent::Error(_) => return None,
                }
            }
            if let Some(outcome) = outcome(known) {
                return Some(outcome);
            }
        }
    }

    /// Some causes, such as a volume that does not mount, show only in events. Without the right to list them, none.
    pub(crate) async fn warnings(&self) -> Warnings {
        let (api, parameters) = (self.api::<Event>(), ListParams::default().fields("type=Warning"));
        let mut events = self.ask("list the events", api.list(&parameters)).await.map_or(Vec::new(), |it| it.items);
        events.sort_by_key(|event| event.last_timestamp.clone());
        Warnings(events.into_iter().filter_map(|event| event.involved_object.uid.zip(event.message)).collect())
    }

    pub(crate) fn api<K>(&self) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::default_namespaced(self.client.clone())
    }

    /// Gives a request a deadline, and its error the words "could not `action`".
    pub(crate) async fn ask<T>(&self, action: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let cause = match tokio::time::timeout(PATIENCE, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) => status.message,
            Ok(Err(error)) => format!("{}: {}", self.server, anyhow::Error::new(error).root_cause()),
            Err(_) => format!("{} has not answered for {} s", self.server, PATIENCE.as_secs()),
        };
        Err(Error::Cluster(format!("could not {action} in the namespace {}: {cause}", self.namespace())))
    }
}

/// The latest warning about each object, by its uid.
#[derive(Default)]
pub(crate) struct Warnings(BTreeMap<String, String>);

impl Warnings {
    pub fn added_to(&self, state: &str, uid: Option<&str>) -> String {
        match uid.and_then(|uid| self.0.get(uid)).filter(|warning| !state.contains(warning.as_str())) {
            Some(warning) => format!("{state}; last warning: {warning}"),
            None => state.to_owned(),
        }
    }
}
