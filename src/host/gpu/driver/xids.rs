//! Receives one card's Xid errors from NVML.

use std::ffi::c_uint;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet};
use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::nvml::OpenCard;
use crate::host::gpu::messages::Event;

/// In an event, the instance id of an Xid that concerns the whole card.
const NO_INSTANCE: c_uint = 0xFFFF_FFFF;

pub(super) struct Xids {
    events: EventSet<'static>,
    /// Each device's GPU instance id and compute instance id, if it is a MIG slice and NVML reports them.
    instances: Vec<Option<[c_uint; 2]>>,
}

impl Xids {
    /// Returns `None` if the card does not support Xid events. Any other error may be transient.
    pub fn register(open: &OpenCard) -> Result<Option<Self>, NvmlError> {
        let register = |set| open.card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|it| it.error);
        match open.card.nvml().create_event_set().and_then(register) {
            Ok(events) => Ok(Some(Self { events, instances: open.devices().iter().map(instances_of).collect() })),
            Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns the next Xid, without blocking. After an error, the caller must register the card again.
    ///
    /// Uses the raw bindings, because the wrapper drops the event's MIG instance ids.
    pub fn next(&self) -> Result<Option<Event>, NvmlError> {
        let wait = nvml_sym(self.events.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
        let mut event = nvmlEventData_t {
            device: std::ptr::null_mut(),
            eventType: 0,
            eventData: 0,
            gpuInstanceId: NO_INSTANCE,
            computeInstanceId: NO_INSTANCE,
        };
        // SAFETY: the set lives as long as `self`, and `event` is the struct that the call fills.
        match nvml_try(unsafe { wait(self.events.handle(), &raw mut event, 0) }) {
            Ok(()) => {
                let named = [event.gpuInstanceId, event.computeInstanceId];
                let is_hit = |ids: [c_uint; 2]| named.iter().zip(ids).all(|(it, id)| [id, NO_INSTANCE].contains(it));
                let devices = (0..self.instances.len()).filter(|device| self.instances[*device].is_none_or(is_hit));
                Ok(Some(Event::Xid { xid: event.eventData, devices: devices.collect() }))
            }
            // The call returns "lost" when any GPU is lost. Stay registered, or this card's events would be dropped.
            Err(NvmlError::Timeout | NvmlError::GpuLost) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn instances_of(device: &Device) -> Option<[c_uint; 2]> {
    let library = device.nvml().lib();
    let [gpu, compute] = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(|call| {
        let mut id = 0;
        // SAFETY: the handle is valid while NVML is loaded, and the call writes one integer.
        nvml_try(unsafe { call.as_ref().ok()?(device.handle(), &raw mut id) }).ok().map(|()| id)
    });
    Some([gpu?, compute?])
}
