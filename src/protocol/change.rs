//! Describes requests that change a server's state, and so must reach more than one worker.

use serde::{Deserialize, Serialize};

use crate::config::Api;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    System,
    Cuda,
}

/// The names of the variants are part of the stored format of the hand-over state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    RegisterSystem(String),
    /// The region's name, and the client's `device_id` for its GPU.
    RegisterCuda(String, i64),
    /// Without a name, unregisters every region of that kind.
    Unregister(Memory, Option<String>),
    Load(String),
    Unload(String),
    /// Trace or log settings. A request may set only some values, so a later request does not replace an earlier one.
    Setting,
    /// Replaces the whole set of models.
    Configure,
}

impl Change {
    /// The API that has this request. A server with another API would only refuse it.
    pub fn api(&self) -> Api {
        if *self == Self::Configure { Api::Tfserving } else { Api::Kserve }
    }

    pub fn is_about_memory(&self) -> bool {
        matches!(self, Self::RegisterSystem(_) | Self::RegisterCuda(..) | Self::Unregister(..))
    }

    pub fn adds_models(&self) -> bool {
        matches!(self, Self::Load(_) | Self::Configure)
    }

    pub fn region(&self) -> Option<(Memory, &str)> {
        match self {
            Self::RegisterSystem(name) => Some((Memory::System, name)),
            Self::RegisterCuda(name, _) => Some((Memory::Cuda, name)),
            _ => None,
        }
    }

    pub fn model(&self) -> Option<&str> {
        match self {
            Self::Load(model) | Self::Unload(model) => Some(model),
            _ => None,
        }
    }

    /// Returns true if a worker that receives this change does not need to receive `earlier`.
    pub fn supersedes(&self, earlier: &Self) -> bool {
        match self {
            Self::Unregister(memory, name) => earlier.region().is_some_and(|(its_memory, its_name)| {
                its_memory == *memory && name.as_ref().is_none_or(|name| name == its_name)
            }),
            Self::Load(model) | Self::Unload(model) => earlier.model() == Some(model),
            Self::Configure => *earlier == Self::Configure,
            Self::RegisterSystem(_) | Self::RegisterCuda(..) | Self::Setting => false,
        }
    }

    /// Describes the change for log and error messages.
    pub fn describe(&self) -> String {
        match self {
            Self::RegisterSystem(name) | Self::RegisterCuda(name, _) => format!("registering region {name:?}"),
            Self::Unregister(..) => "unregistering".to_owned(),
            Self::Load(model) => format!("loading model {model:?}"),
            Self::Unload(model) => format!("unloading model {model:?}"),
            Self::Setting => "changing a setting".to_owned(),
            Self::Configure => "reloading the models' config".to_owned(),
        }
    }
}
