//! A running gpulb.

use std::fs::File;
use std::net::SocketAddr;
use std::process::{Child, Command};

use rustix::process::Signal;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::ChildStderr;
use tokio::task::JoinHandle;

use super::client::{Reply, call, get};
use super::host::{Finished, Host, is_alive, signal};
use super::{soon, until};

pub const ANY_PORTS: &str = "listen: 127.0.0.1:0\nadmin: {listen: '127.0.0.1:0'}\n";

pub struct Gpulb {
    pub host: Host,
    pub address: SocketAddr,
    pub admin: SocketAddr,
    process: Process,
}

/// Killing gpulb is enough: its keepers then end the workers.
pub struct Process(pub Child);

impl Process {
    /// Standard error, which stalls while it is not read.
    pub fn piped_log(&mut self) -> PipedLog {
        PipedLog(BufReader::new(ChildStderr::from_std(self.0.stderr.take().unwrap()).unwrap()).lines())
    }
}

pub struct PipedLog(Lines<BufReader<ChildStderr>>);

impl PipedLog {
    pub async fn line_with(&mut self, phrase: &str) -> String {
        loop {
            let line = soon(phrase, self.0.next_line()).await.unwrap().expect("the log goes on");
            if line.contains(phrase) {
                return line;
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The addresses that the log gives after `phrase`.
pub fn addresses_after(log: &str, phrase: &str) -> Vec<SocketAddr> {
    log.split(phrase).skip(1).map(|rest| rest.split([' ', ';']).next().unwrap().parse().unwrap()).collect()
}

/// The lines of an upstream whose servers the test runs, one on each GPU from `first_gpu` on.
pub fn servers(first_gpu: usize, addresses: &[SocketAddr]) -> String {
    let entries =
        addresses.iter().zip(first_gpu..).map(|(address, gpu)| format!("{{gpu: {gpu}, url: 'http://{address}'}}"));
    format!("    servers: [{}]\n    ready: tcp\n", entries.collect::<Vec<_>>().join(", "))
}

impl Gpulb {
    /// Returns once every worker is ready.
    pub async fn start(host: Host, config: &str) -> Self {
        let gpulb = Self::spawn(host, config).await;
        gpulb.until_all_ready().await;
        gpulb
    }

    /// In front of one server that the test runs. `keys` are more lines of the upstream.
    pub async fn before(server: SocketAddr, keys: &str) -> Self {
        let config = format!(
            "upstreams:\n  m:\n    servers: [{{gpu: 0, url: 'http://{server}'}}]\n    ready: tcp\n    {keys}\n"
        );
        Self::start(Host::with_gpus(1), &config).await
    }

    /// Returns once gpulb listens.
    pub async fn spawn(host: Host, config: &str) -> Self {
        host.write("config.yaml", &format!("{ANY_PORTS}{config}"));
        Self::run(host, &["run"]).await
    }

    pub async fn run(host: Host, arguments: &[&str]) -> Self {
        Self::run_command(host.command(arguments), host).await
    }

    pub async fn run_command(mut command: Command, host: Host) -> Self {
        let mut process = Process(command.stderr(File::create(host.path("log")).unwrap()).spawn().unwrap());
        until("gpulb listens", async || {
            assert!(process.0.try_wait().unwrap().is_none(), "gpulb ended: {}", host.read("log"));
            host.read("log").contains("try: curl")
        })
        .await;
        let log = host.read("log").replace("https://", "http://");
        let (address, admin) =
            (addresses_after(&log, "listening on http://")[0], addresses_after(&log, "admin on http://")[0]);
        Self { host, address, admin, process }
    }

    pub fn edit(&self, config: &str) {
        self.host.write("config.yaml", &format!("{ANY_PORTS}{config}"));
    }

    /// Starts a command that talks to this instance.
    pub fn ask(&self, arguments: &[&str]) -> JoinHandle<Finished> {
        let mut command = self.host.command(arguments);
        command.env("GPULB_ADMIN", self.admin.to_string());
        tokio::task::spawn_blocking(move || Finished::of(command))
    }

    pub async fn cli(&self, arguments: &[&str]) -> Finished {
        soon("the command ends", self.ask(arguments)).await.unwrap()
    }

    pub async fn reload(&self, config: &str) -> Finished {
        self.edit(config);
        self.cli(&["reload"]).await
    }

    /// One field of every worker's row.
    pub async fn column(&self, field: &str) -> Vec<Value> {
        self.workers().await.iter().map(|worker| worker[field].clone()).collect()
    }

    pub async fn worker_pid(&self, row: usize) -> u64 {
        self.column("pid").await[row].as_u64().unwrap()
    }

    /// Starts a request that an actor on this GPU answers once the file `go` exists.
    pub async fn hold(&self, gpu: &'static str) -> JoinHandle<Reply> {
        let (address, held) = (self.address, self.host.read("ledger").len());
        let reply = tokio::spawn(async move {
            get(address, "/", &[("x-gpu-affinity", gpu), ("x-until", "go"), ("x-mark", "held")]).await
        });
        until("the request runs", async || self.host.read("ledger").len() > held).await;
        reply
    }

    pub async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        get(self.address, path, headers).await
    }

    pub async fn post_json(&self, path: &str, headers: &[(&str, &str)], json: Value) -> Reply {
        call(self.address, "POST", path, headers, json.to_string()).await
    }

    pub async fn on_gpu(&self, name: &str) -> Reply {
        self.get("/", &[("x-gpu-affinity", name)]).await
    }

    /// The GPUs that this many requests go to, one after another.
    pub async fn chosen(&self, requests: usize) -> String {
        let mut devices = String::new();
        for _ in 0..requests {
            devices += self.get("/", &[]).await.header("x-gpu-device");
        }
        devices
    }

    pub async fn until_chosen(&self, devices: &str) {
        until(&format!("requests go to {devices}"), async || self.chosen(devices.len()).await == devices).await;
    }

    pub async fn status(&self) -> Value {
        get(self.admin, "/api/status", &[]).await.json()
    }

    /// The sum of the samples whose name and labels start with `series`. `None` if there is none.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let page = String::from_utf8(get(self.admin, "/metrics", &[]).await.body.into()).unwrap();
        let samples = page.lines().filter(|line| line.starts_with(series));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    pub async fn until_metric(&self, series: &str, value: f64) {
        until(&format!("{series} is {value}"), async || self.metric(series).await == Some(value)).await;
    }

    pub async fn workers(&self) -> Vec<Value> {
        self.status().await["workers"].as_array().unwrap().clone()
    }

    pub async fn until_all_ready(&self) {
        let are_ready = |states: Vec<Value>| !states.is_empty() && states.iter().all(|state| state == "ready");
        until("every worker is ready", async || are_ready(self.column("state").await)).await;
    }

    /// Waits until the status has `value` at a JSON pointer such as `/workers/0/state`.
    pub async fn until_status(&self, pointer: &str, value: impl Into<Value>) {
        let value = value.into();
        until(&format!("{pointer} is {value}"), async || self.status().await.pointer(pointer) == Some(&value)).await;
    }

    pub async fn until_logged(&self, phrase: &str) {
        until(&format!("{phrase:?} is logged"), async || self.host.read("log").contains(phrase)).await;
    }

    /// The pid of the process that serves.
    pub async fn server_pid(&self) -> u64 {
        self.status().await["pid"].as_u64().unwrap()
    }

    pub async fn upgrade(&self) {
        self.cli(&["upgrade"]).await.expect(0, &["upgraded: gpulb"]);
    }

    /// Kills gpulb's first process, and returns the host once no gpulb serves.
    pub async fn kill(mut self) -> Host {
        let server = self.server_pid().await;
        self.signal(Signal::KILL);
        self.exit_code().await;
        until("the server is gone", async || !is_alive(server)).await;
        std::mem::replace(&mut self.host, Host::with_gpus(0))
    }

    pub fn pid(&self) -> u64 {
        self.process.0.id().into()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        until("gpulb ends", async || self.process.0.try_wait().unwrap().is_some()).await;
        self.process.0.wait().unwrap().code()
    }
}

impl Drop for Gpulb {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.host.read("log").lines().take(100).for_each(|line| eprintln!("{line:.300}"));
        }
    }
}

pub fn peak_memory_kib(pid: u64) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}
