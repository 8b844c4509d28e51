//! A bounded random sample of one model's requests.

use std::collections::HashMap;

use super::load::Load;
use crate::Request;

/// When a sample has this many requests, half of them are dropped.
const MAX_OBSERVATIONS: usize = 4096;
const MAX_NAMES: usize = 16_384;
/// Without this limit, a key with a unique value for each request would use up `MAX_NAMES`.
const MAX_VALUES_OF_KEY: usize = 1024;

pub(super) struct Sample {
    pub(super) model: String,
    pub(super) observations: Vec<Observation>,
    pub(super) seen: u64,
    /// One request in this many is kept.
    pub(super) stride: u32,
    /// Whether the traces were themselves sampled.
    pub(super) is_of_sample: bool,
    pub(super) load: Load,
    random: fastrand::Rng,
}

/// What is kept of a request. Times are in seconds.
pub(super) struct Observation {
    pub(super) start: f64,
    pub(super) duration: f32,
    pub(super) first_token: Option<f32>,
    pub(super) per_token: Option<f32>,
    pub(super) input_tokens: Option<f32>,
    pub(super) output_tokens: Option<f32>,
    pub(super) in_flight: Option<f32>,
    /// `None` unless the engine reports cached tokens.
    pub(super) is_cache_miss: Option<bool>,
    pub(super) weight: f32,
    pub(super) attributes: Box<[NameId]>,
    pub(super) owner: Option<NameId>,
    pub(super) stages: Box<[StageTime]>,
}

#[derive(Clone, Copy)]
pub(super) struct StageTime {
    pub(super) name: NameId,
    pub(super) seconds: f32,
    pub(super) is_before_first_token: bool,
}

pub(super) type NameId = u16;

/// Interns attribute key-value pairs, and stage names under an empty key.
#[derive(Default)]
pub(super) struct Names {
    pairs: Vec<(String, String)>,
    ids: HashMap<String, HashMap<String, NameId>>,
}

impl Names {
    fn id(&mut self, key: &str, value: &str) -> Option<NameId> {
        if let Some(&id) = self.ids.get(key).and_then(|values| values.get(value)) {
            return Some(id);
        }
        let values = self.ids.get(key).map_or(0, HashMap::len);
        if self.pairs.len() == MAX_NAMES || values == MAX_VALUES_OF_KEY {
            return None;
        }
        let id = self.pairs.len() as NameId;
        self.ids
            .entry(key.into())
            .or_default()
            .insert(value.into(), id);
        self.pairs.push((key.into(), value.into()));
        Some(id)
    }

    pub(super) fn get(&self, id: NameId) -> (&str, &str) {
        let (key, value) = &self.pairs[usize::from(id)];
        (key, value)
    }

    pub(super) fn len(&self) -> usize {
        self.pairs.len()
    }
}

impl Sample {
    pub(super) fn new(model: &str) -> Self {
        Self {
            model: model.into(),
            observations: Vec::new(),
            seen: 0,
            stride: 1,
            is_of_sample: false,
            load: Load::default(),
            // A fixed seed, so that the same traces give the same findings.
            random: fastrand::Rng::with_seed(0),
        }
    }

    pub(super) fn add(&mut self, request: &Request, names: &mut Names) {
        self.seen += 1;
        self.is_of_sample |= request.weight != Some(1.0);
        if self.random.u32(..self.stride) != 0 {
            return;
        }
        self.observations.push(Observation::of(request, names));
        if self.observations.len() == MAX_OBSERVATIONS {
            self.observations.retain(|_| self.random.bool());
            self.stride = self.stride.saturating_mul(2);
        }
    }
}

pub(super) fn start_seconds(request: &Request) -> f64 {
    request.start_unix_nanos as f64 / 1e9
}

impl Observation {
    fn of(request: &Request, names: &mut Names) -> Self {
        let narrow = |number: Option<f64>| number.map(|number| number as f32);
        let attributes: Vec<_> = (request.attributes.iter())
            .map(|(key, value)| names.id(key, value))
            .collect();
        let stages = request.stages.iter().filter_map(|stage| {
            Some(StageTime {
                name: names.id("", &stage.name)?,
                seconds: stage.seconds as f32,
                is_before_first_token: stage.is_before_first_token,
            })
        });
        Self {
            start: start_seconds(request),
            duration: request.duration as f32,
            first_token: narrow(request.first_token),
            per_token: narrow(request.per_token),
            input_tokens: narrow(request.input_tokens),
            output_tokens: narrow(request.output_tokens),
            in_flight: narrow(request.in_flight),
            is_cache_miss: (request.cached_tokens.zip(request.input_tokens))
                .map(|(cached, input)| cached < input / 2.0),
            weight: request.weight.unwrap_or(1.0) as f32,
            owner: request.owner.and_then(|position| attributes[position]),
            stages: stages.collect(),
            attributes: attributes.into_iter().flatten().collect(),
        }
    }

    pub(super) fn end(&self) -> f64 {
        self.start + f64::from(self.duration)
    }

    pub(super) fn stage(&self, name: NameId) -> f32 {
        let stage = self.stages.iter().find(|stage| stage.name == name);
        stage.map_or(0.0, |stage| stage.seconds)
    }
}
