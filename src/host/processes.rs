//! Reads information about other processes from `/proc`, and spawns children from gpulb's own binary.

mod child;
pub mod exits;
pub mod frame;
pub mod link;
pub mod same_user;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, getpid};

pub use child::{OwnChild, is_own_child};

pub struct Entry {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub name: String,
    pub is_suspended: bool,
    pub cpu_time: Duration,
    pub resident_bytes: u64,
    /// In clock ticks since boot.
    pub started: u64,
}

pub fn entry(pid: Pid) -> Option<Entry> {
    // `pid (name) state parent …`, where the name may hold any bytes.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = fields.split_whitespace().collect();
    let number = |position: usize| fields.get(position)?.parse::<u64>().ok();
    Some(Entry {
        pid,
        parent: Pid::from_raw(number(1)?.try_into().ok()?),
        name: name.to_owned(),
        is_suspended: matches!(*fields.first()?, "T" | "t"),
        cpu_time: Duration::from_millis((number(11)? + number(12)?) * 1000 / rustix::param::clock_ticks_per_second()),
        resident_bytes: number(21)? * rustix::param::page_size() as u64,
        started: number(19)?,
    })
}

/// False if `/proc` belongs to another PID namespace, whose pids would name the wrong processes.
fn is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == getpid().to_string().as_str())
}

fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").ok().filter(|_| is_ours()).into_iter().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
}

fn children(of: Pid) -> Vec<Entry> {
    let threads = fs::read_dir(format!("/proc/{of}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| entry(Pid::from_raw(pid.parse().ok()?)?)).collect()
}

/// Returns the processes that match `is_root`, and all their descendants. Reads every process of the host.
pub fn trees(is_root: impl Fn(&Entry) -> bool) -> Vec<Entry> {
    let (mut found, mut others): (Vec<_>, Vec<_>) = pids().filter_map(entry).partition(is_root);
    let mut visited = 0;
    while let Some(parent) = found.get(visited).map(|entry| entry.pid) {
        found.extend(others.extract_if(.., |other| other.parent == Some(parent)));
        visited += 1;
    }
    found
}

/// Reads only the descendants, so that its cost does not grow with the number of workers.
pub fn descendants(of: Pid) -> Vec<Entry> {
    let (mut found, mut visited) = (if is_ours() { children(of) } else { Vec::new() }, 0);
    while let Some(parent) = found.get(visited).map(|entry| entry.pid) {
        found.extend(children(parent));
        visited += 1;
    }
    found
}

/// Returns each file descriptor's path in `/proc`, and its target. Fails for another user's process.
pub fn open_files(pid: Pid) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let links = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path());
    let targets = links.filter_map(|link| match fs::read_link(&link) {
        Err(closed) if closed.kind() == io::ErrorKind::NotFound => None,
        target => Some(target.map(|target| (link, target))),
    });
    targets.collect()
}

/// `variable` is `NAME=value`. False for another user's process.
pub fn has_in_its_environment(pid: Pid, variable: &str) -> bool {
    let all = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    all.split(|byte| *byte == 0).any(|found| found == variable.as_bytes())
}

/// Whether any process that gpulb can inspect has one of these files open for writing.
pub fn any_is_being_written(files: &[PathBuf]) -> bool {
    let files: Vec<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    // The permissions of the symlink itself show how the file was opened.
    let writes = |link: &Path| link.symlink_metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
    pids()
        .filter_map(|pid| open_files(pid).ok())
        .flatten()
        .any(|(link, target)| files.contains(&target) && writes(&link))
}

/// The sockets that would accept a connection to 127.0.0.1 on this port, named as [`open_files`] names them.
pub fn listeners(port: u16) -> Vec<PathBuf> {
    all_listeners().filter(|(its_port, _)| *its_port == port).map(|(_, socket)| socket).collect()
}

/// Like [`listeners`], for every port.
pub fn all_listeners() -> impl Iterator<Item = (u16, PathBuf)> {
    const LISTENING: &str = "0A";
    // 127.0.0.1, 0.0.0.0, :: and ::ffff:127.0.0.1, in the kernel's hex format.
    let is_reached = |ip: &str| ip.ends_with("0100007F") || ip.bytes().all(|digit| digit == b'0');
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|table| File::open(table).ok());
    let rows = tables.flat_map(|table| {
        let rows = BufReader::new(table).lines().map_while(Result::ok).skip(1);
        // The table has the listeners first. Stop after them, since very many connections may follow.
        rows.take_while(|row| row.split_whitespace().nth(3) == Some(LISTENING))
    });
    let socket = move |row: String| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let (_, port) = fields.get(1)?.split_once(':').filter(|(ip, _)| is_reached(ip))?;
        Some((u16::from_str_radix(port, 16).ok()?, format!("socket:[{}]", fields.get(9)?).into()))
    };
    rows.filter_map(socket)
}
