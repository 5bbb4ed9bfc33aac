//! Says which of the pool's models can run together, from their given or remembered sizes.

use bytesize::ByteSize;

use crate::cli::tell;
use crate::config::{Copies, Supervised, UpstreamPlan, can_fit, memory_by_slot};
use crate::device::{Device, Inventory, describe_devices};
use crate::host::remembered_sizes;
use crate::lifecycle::pool::Sizes;

const MOST_NAMES: usize = 12;

struct Model<'a> {
    name: &'a str,
    is_pooled: bool,
    /// The copies that always run.
    lasting: usize,
    /// One copy, and where its size is from. `None` if that is not known yet.
    size: Option<(Copies, &'static str)>,
}

/// Simulated GPUs have a size, and a warning of their own.
pub fn warning_about_readings(plans: &[UpstreamPlan]) -> Option<String> {
    let pooled = plans.iter().filter(|plan| plan.config.pool().is_some()).flat_map(|plan| &plan.gpus);
    let mut blind: Vec<Device> =
        pooled.filter(|it| it.is_identified() && it.identity().memory.is_none()).cloned().collect();
    blind.sort_by_key(|device| device.slot);
    blind.dedup();
    (!blind.is_empty()).then(|| {
        let gpus = describe_devices(&blind);
        format!("NVML has no memory reading for {gpus}, so a GPU there holds one pooled copy, whatever gpu_memory says")
    })
}

/// Empty if no upstream is in the pool.
pub fn describe(plans: &[UpstreamPlan], inventory: &Inventory) -> String {
    if plans.iter().all(|plan| plan.config.pool().is_none()) {
        return String::new();
    }
    let sizes = remembered_sizes::read().inspect_err(|cause| tell("warning", cause)).unwrap_or_default();
    let models: Vec<_> =
        plans.iter().filter_map(|it| Some(model(it, it.config.workers.supervised()?, &sizes))).collect();
    let room = memory_by_slot(inventory);
    let fit = |chosen: &[&Model]| {
        let copies = models.iter().filter_map(|model| {
            let count = model.lasting.max(chosen.iter().any(|it| it.name == model.name).into());
            model.size.as_ref().map(|(one, _)| Copies { count, ..one.clone() })
        });
        can_fit(&copies.filter(|copies| copies.count > 0).collect::<Vec<_>>(), room.clone())
    };
    let pooled: Vec<_> = models.iter().filter(|model| model.is_pooled).collect();
    let sized: Vec<_> = pooled.iter().copied().filter(|model| model.size.is_some()).collect();
    let mut runnable: Vec<_> = sized.iter().copied().filter(|model| fit(&[model]) != Some(false)).collect();

    let mut text = "\nThe pool, if no other job uses the GPUs:\n".to_owned();
    for model in &pooled {
        let line = match &model.size {
            None => "its size or its GPUs' memory is not known, so it starts with a GPU to itself".to_owned(),
            Some((one, source)) => {
                let each = if one.gpus_per_worker > 1 {
                    format!(" on each of {} GPUs", one.gpus_per_worker)
                } else {
                    String::new()
                };
                let company = if runnable.iter().any(|it| it.name == model.name) {
                    let others = runnable.iter().filter(|other| other.name != model.name);
                    let rivals = others.filter(|other| fit(&[model, other]) == Some(false));
                    names(rivals.copied()).map(|rivals| format!("; takes turns with {rivals}")).unwrap_or_default()
                } else if can_fit(std::slice::from_ref(one), room.clone()) != Some(false) {
                    "; DOES NOT FIT beside the fixed workers and the copies of each `min`".to_owned()
                } else {
                    "; CAN NEVER FIT, so its requests get no_room".to_owned()
                };
                format!("{}{each} ({source}){company}", ByteSize(one.bytes))
            }
        };
        text += &format!("  {}: {line}\n", model.name);
    }
    runnable
        .sort_by_key(|model| model.size.as_ref().map(|(one, _)| one.bytes.saturating_mul(one.gpus_per_worker as u64)));
    let most = (0..=runnable.len()).take_while(|count| fit(&runnable[..*count]) == Some(true)).last().unwrap_or(0);
    match names(runnable[..most].iter().copied()) {
        Some(_) if most == pooled.len() => text + "  All of them can run together.\n",
        Some(names) if most == runnable.len() => text + &format!("  These can run together: {names}.\n"),
        Some(names) => text + &format!("  {most} of the {} can run together, for example {names}.\n", runnable.len()),
        None => text,
    }
}

fn model<'a>(plan: &'a UpstreamPlan, config: &Supervised, sizes: &Sizes) -> Model<'a> {
    let fingerprint = config.fingerprint();
    let measured = plan.gpus.iter().filter_map(|gpu| sizes.get(fingerprint, gpu)).map(|it| (it.bytes, "measured"));
    let size = config.gpu_memory.value.map(|bytes| (bytes, "gpu_memory")).or(measured.max());
    let size = size.filter(|_| plan.gpus.iter().any(|gpu| gpu.identity().memory.is_some()));
    Model {
        name: &plan.config.name,
        is_pooled: config.pool.is_some(),
        lasting: config.pool.as_ref().map_or(plan.workers.len(), |pool| pool.min.value),
        size: size.map(|(bytes, source)| (plan.copies(config, 1, bytes), source)),
    }
}

fn names<'a>(models: impl Iterator<Item = &'a Model<'a>>) -> Option<String> {
    let names: Vec<_> = models.map(|model| model.name).take(MOST_NAMES + 1).collect();
    let more = if names.len() > MOST_NAMES { ", and more" } else { "" };
    (!names.is_empty()).then(|| names[..names.len().min(MOST_NAMES)].join(", ") + more)
}
