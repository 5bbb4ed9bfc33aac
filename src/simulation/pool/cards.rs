//! Simulates the GPUs' memory: allocations that can fail, and a driver that frees memory late.

use std::time::{Duration, Instant};

use crate::device::Memory;

pub const GIB: u64 = 1 << 30;
pub const CARD: u64 = 80 * GIB;

struct Block {
    pid: u32,
    gpu: usize,
    bytes: u64,
    ended: Option<Instant>,
}

pub(super) struct Cards {
    pub free_lag: Duration,
    pub lists_processes: bool,
    /// By GPU.
    pub foreign: Vec<u64>,
    blocks: Vec<Block>,
}

impl Cards {
    pub fn new(foreign: Vec<u64>, free_lag: Duration, lists_processes: bool) -> Self {
        Self { free_lag, lists_processes, foreign, blocks: Vec::new() }
    }

    pub fn read(&mut self, now: Instant, gpu: usize) -> Memory {
        self.blocks.retain(|block| block.ended.is_none_or(|ended| now < ended + self.free_lag));
        let here = || self.blocks.iter().filter(|block| block.gpu == gpu);
        let used = self.foreign[gpu] + here().map(|block| block.bytes).sum::<u64>();
        let listed = here().filter(|block| self.lists_processes && block.ended.is_none());
        Memory { free: CARD - used, used, processes: listed.map(|block| (block.pid, block.bytes)).collect() }
    }

    /// Sets what the process holds on each of the GPUs. Returns false if that does not fit.
    pub fn hold(&mut self, now: Instant, pid: u32, gpus: &[usize], bytes: u64) -> bool {
        gpus.iter().all(|gpu| {
            let before: u64 = self.blocks.iter().filter(|it| (it.pid, it.gpu) == (pid, *gpu)).map(|it| it.bytes).sum();
            let fits = bytes <= before + self.read(now, *gpu).free;
            if fits {
                self.blocks.retain(|block| (block.pid, block.gpu) != (pid, *gpu));
                self.blocks.push(Block { pid, gpu: *gpu, bytes, ended: None });
            }
            fits
        })
    }

    pub fn end(&mut self, now: Instant, pid: u32) {
        self.blocks.iter_mut().filter(|block| block.pid == pid).for_each(|block| _ = block.ended.get_or_insert(now));
    }
}
