//! Declares and reads the keys with which an upstream joins the pool.

use std::time::Duration;

use http::uri::PathAndQuery;
use serde_json::json;

use super::field::Field;
use super::key::{Kind, keys};
use super::kind::{count, count_or, positive_duration_or, size_or, text};
use super::values::{self, word_or};
use super::{ConfigError, Placed, shape};

/// The scheduler's sets of workers have 128 bits, and stopped copies keep their numbers for a while.
pub const MOST_COPIES: usize = 100;

/// How the pool runs an upstream.
#[derive(Clone, Debug)]
pub struct Pooled {
    pub min: Placed<usize>,
    pub max: usize,
    pub idle_timeout: Option<Duration>,
    pub sleep: Option<Sleep>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sleep {
    pub sleep_path: PathAndQuery,
    pub wake_path: PathAndQuery,
}

keys!(PoolKeys {
    /// Joins the pool: copies start on demand, where there is room. {min: 0, max: 4}, or 0-4.
    workers: (usize, usize) => workers(),
    /// What a worker needs on each of its GPUs. auto measures it.
    gpu_memory: Option<u64> = "auto" => size_or("auto", 1 << 20..=1 << 50),
    /// A copy above `min` that is unused for this long stops or sleeps.
    idle_timeout: Option<Duration> = "none" => positive_duration_or("none"),
    /// gpulb POSTs this instead of stopping a copy, for example /sleep?level=1.
    sleep_path: Option<PathAndQuery> = "none" => text(word_or("none", path)),
    /// gpulb POSTs this to a copy that sleeps, for example /wake_up.
    wake_path: Option<PathAndQuery> = "none" => text(word_or("none", path)),
});

keys!(CopiesKeys {
    /// Copies that always run.
    min: usize = "0" => count(0..=MOST_COPIES),
    /// The most copies. all allows as many as have a place.
    max: Option<usize> = "all" => count_or("all", 1..=MOST_COPIES),
});

impl PoolKeys<'_> {
    /// `None` for an upstream with fixed workers.
    pub(super) fn pooled(&self) -> Result<Option<Pooled>, ConfigError> {
        let (idle_timeout, sleep_path, wake_path) =
            (self.idle_timeout().read()?, self.sleep_path().read()?, self.wake_path().read()?);
        let Some((min, max)) = self.workers().optional()? else {
            let given = [("idle_timeout", idle_timeout.is_some()), ("sleep_path", sleep_path.is_some())];
            return match given.into_iter().chain([("wake_path", wake_path.is_some())]).find(|(_, is_given)| *is_given) {
                Some((key, _)) => Err(self.0.place_of(key).error(
                    "this applies to an upstream in the pool; add for example `workers: {min: 0, max: 1}`, or remove it",
                )),
                None => Ok(None),
            };
        };
        let sleep = match (sleep_path, wake_path) {
            (Some(sleep_path), Some(wake_path)) => Some(Sleep { sleep_path, wake_path }),
            (Some(_), None) => return Err(self.sleep_path().place().error("add a `wake_path`, such as /wake_up")),
            (None, Some(_)) => return Err(self.wake_path().place().error("add a `sleep_path`, such as /sleep")),
            (None, None) => None,
        };
        Ok(Some(Pooled { min: Placed { value: min, place: self.workers().place() }, max, idle_timeout, sleep }))
    }

    pub(super) fn size(&self) -> Result<Placed<Option<u64>>, ConfigError> {
        self.gpu_memory().placed()
    }
}

fn workers() -> Kind<(usize, usize)> {
    let range = json!({"type": ["integer", "string"], "pattern": r"^\s*[0-9]|\$\{"});
    Kind::new(json!({"anyOf": [shape::section(CopiesKeys::declarations()), range]}), |field| {
        let (min, max) = if field.is_a_map() { read_section(field)? } else { field.parse(read_range)? };
        if min > max {
            return Err(field.error(format!("min ({min}) is over max ({max}); lower min, or raise max")));
        }
        Ok((min, max))
    })
}

fn read_section(field: &Field) -> Result<(usize, usize), ConfigError> {
    let keys = CopiesKeys(field.section(&CopiesKeys::names())?);
    Ok((keys.min().read()?, keys.max().read()?.unwrap_or(MOST_COPIES)))
}

fn read_range(text: &str) -> Result<(usize, usize), String> {
    let (min, max) = text.split_once(['-', '–']).unwrap_or((text, text));
    if max.trim() == "all" {
        let advice = || "write 0-all for copies on demand, or remove `workers` for one worker on each GPU".to_owned();
        return values::count(0..=MOST_COPIES)(min.trim()).map(|min| (min, MOST_COPIES)).map_err(|_| advice());
    }
    let ends = values::count(0..=MOST_COPIES)(min.trim()).ok().zip(values::count(1..=MOST_COPIES)(max.trim()).ok());
    ends.ok_or_else(|| format!("{text:?} is not MIN-MAX with a MAX from 1 to {MOST_COPIES}; write for example 0-4"))
}

fn path(text: &str) -> Result<PathAndQuery, String> {
    values::probe_path(text).map_err(|_| format!("{text:?} is not a path; write for example /sleep or /wake_up"))
}
