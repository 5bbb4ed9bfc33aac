//! Remembers how much GPU memory each command takes on each kind of GPU, and defines the file's format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::Device;

const FORMAT: u32 = 1;
/// Each edit of a command adds an entry. The entries that were measured longest ago are dropped.
const MOST_ENTRIES: usize = 4096;
const LONGEST_START_SECONDS: f64 = 86_400.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    gpu: String,
    /// Rounded. It tells MIG slices of different sizes apart.
    gpu_gib: u64,
    /// The peak, on each of a worker's GPUs.
    pub bytes: u64,
    pub asleep_bytes: Option<u64>,
    pub start_seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// A hash, since a command may hold secrets.
    command: String,
    #[serde(flatten)]
    measured: Measured,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    /// The latest is last.
    sizes: Vec<Entry>,
}

#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// By the command's fingerprint. The number orders the entries by age.
    commands: BTreeMap<u64, Vec<(u64, Measured)>>,
    updates: u64,
    /// The value of `updates` at the last [`Self::take_news`].
    saved: u64,
}

fn gib_of(device: &Device) -> u64 {
    device.identity().memory.unwrap_or(0).saturating_add(1 << 29) >> 30
}

impl Measured {
    fn is_for(&self, device: &Device) -> bool {
        self.gpu == device.identity().name && self.gpu_gib == gib_of(device)
    }
}

impl Sizes {
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let File { version, sizes: entries } = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if version != FORMAT {
            return Err(format!("it has version {version}, and this gpulb reads version {FORMAT}"));
        }
        let mut sizes = Self::default();
        for Entry { command, measured } in entries {
            let command = u64::from_str_radix(&command, 16).map_err(|_| "a command's hash is damaged".to_owned())?;
            if !(0.0..=LONGEST_START_SECONDS).contains(&measured.start_seconds) || measured.bytes >> 50 != 0 {
                return Err("a size or a time is out of range".to_owned());
            }
            sizes.insert(command, measured);
        }
        sizes.saved = sizes.updates;
        Ok(sizes)
    }

    pub fn is_of_a_later_release(bytes: &[u8]) -> bool {
        let file: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
        file["version"].as_u64().is_some_and(|version| version > FORMAT.into())
    }

    pub fn encode(&self) -> String {
        let entry = |(command, measured): (u64, &Measured)| Entry {
            command: format!("{command:016x}"),
            measured: measured.clone(),
        };
        let file = File { version: FORMAT, sizes: self.since(0).map(entry).collect() };
        serde_json::to_string_pretty(&file).unwrap_or_default() + "\n"
    }

    /// Returns the entries that have changed since the last call.
    pub fn take_news(&mut self) -> Option<Self> {
        let mut news = Self::default();
        if self.saved < self.updates {
            self.since(self.saved).for_each(|(command, measured)| news.insert(command, measured.clone()));
        }
        (std::mem::replace(&mut self.saved, self.updates) < self.updates).then_some(news)
    }

    pub fn merge(&mut self, news: &Self) {
        news.since(0).for_each(|(command, measured)| self.insert(command, measured.clone()));
    }

    pub fn get(&self, command: u64, device: &Device) -> Option<&Measured> {
        self.on_any_gpu(command).find(|measured| measured.is_for(device))
    }

    pub fn on_any_gpu(&self, command: u64) -> impl Iterator<Item = &Measured> {
        self.commands.get(&command).into_iter().flatten().map(|(_, measured)| measured)
    }

    pub(super) fn update(&mut self, command: u64, device: &Device, change: impl FnOnce(&mut Measured)) {
        let known = self.get(command, device).cloned();
        let (gpu, gpu_gib) = (device.identity().name.clone(), gib_of(device));
        let mut measured =
            known.clone().unwrap_or(Measured { gpu, gpu_gib, bytes: 0, asleep_bytes: None, start_seconds: 0.0 });
        change(&mut measured);
        measured.start_seconds = measured.start_seconds.min(LONGEST_START_SECONDS);
        if known.as_ref() != Some(&measured) {
            self.insert(command, measured);
        }
    }

    fn insert(&mut self, command: u64, measured: Measured) {
        self.updates += 1;
        let entries = self.commands.entry(command).or_default();
        entries.retain(|(_, other)| (&other.gpu, other.gpu_gib) != (&measured.gpu, measured.gpu_gib));
        entries.push((self.updates, measured));
        if self.commands.len() > MOST_ENTRIES {
            let oldest = self.commands.iter().min_by_key(|(_, entries)| entries.last().map(|(age, _)| *age));
            let oldest = oldest.map(|(command, _)| *command);
            self.commands.retain(|command, _| Some(*command) != oldest);
        }
    }

    /// The entries that were updated after this one, oldest first.
    fn since(&self, update: u64) -> impl Iterator<Item = (u64, &Measured)> {
        let all = self.commands.iter().flat_map(|(command, entries)| entries.iter().map(|entry| (*command, entry)));
        let newer = all.filter(|(_, (age, _))| *age > update).map(|(command, (age, it))| (*age, (command, it)));
        newer.collect::<BTreeMap<_, _>>().into_values()
    }
}
