//! Who calls which template: the call sites of a template, what each one names, and all that is reached.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;
pub(crate) use tiphys_model::names::is_object_name;
use tiphys_model::{ObjectRef, Time};

use crate::diagnostic::Diagnostic;
use crate::field::{At, Field, list, scalar};
use crate::scope::{Lookup, MapScope, Scope};
use crate::seed::Seed;
use crate::tags::{self, Unresolved};
use crate::world::{Entry, Unit, World, template_object};

/// How many objects a `templateRef` whose name has tags may lead us to look up.
const MAX_GUESSES: usize = 256;

/// The fields that make a step or task a loop.
pub(crate) const LOOPS: [&str; 3] = ["withItems", "withParam", "withSequence"];

/// A template, named or inline, and the object that it belongs to.
#[derive(Clone)]
pub(crate) struct Definition<'w> {
    pub unit: &'w Unit,
    pub at: At<'w>,
    pub problems: &'w [Diagnostic],
    pub inline: bool,
}

impl<'w> Definition<'w> {
    pub fn new(unit: &'w Unit, entry: &'w Entry) -> Self {
        Self {
            unit,
            at: At { value: &entry.value, field: entry.field.clone() },
            inline: false,
            problems: &entry.problems,
        }
    }
}

/// A step, a task, a hook, a legacy `onExit` or the entrypoint. The last two are a bare name.
#[derive(Clone)]
pub(crate) struct Call<'w> {
    pub unit: &'w Unit,
    pub at: At<'w>,
}

pub(crate) enum Callee<'w> {
    Template(Definition<'w>),
    /// The name has tags that only the run can fill.
    Named {
        name: String,
        candidates: Vec<(String, Definition<'w>)>,
    },
    NoObject(ObjectRef, Field),
    NoTemplate {
        unit: &'w Unit,
        name: String,
        field: Field,
    },
    Unspecified,
}

/// The steps or tasks of a template, as declared.
pub(crate) fn sites<'w>(template: &At<'w>) -> impl Iterator<Item = At<'w>> + use<'w> {
    let steps = template.get("steps").items().flat_map(|group| group.items());
    steps.chain(template.get("dag").get("tasks").items())
}

/// The hooks under `hooks` by name, with `exit` among them. A legacy `onExit` wins over `hooks.exit`.
pub(crate) fn hooks<'w>(hooks: &At<'w>, on_exit: At<'w>) -> BTreeMap<&'w str, At<'w>> {
    let legacy = on_exit.value.is_string().then_some(("exit", on_exit));
    hooks.entries().chain(legacy).collect()
}

pub(crate) fn site_hooks<'w>(site: &At<'w>) -> BTreeMap<&'w str, At<'w>> {
    if site.has("hooks") || site.has("onExit") {
        hooks(&site.get("hooks"), site.get("onExit"))
    } else {
        BTreeMap::new()
    }
}

/// The templates that some roots lead to, in a fixed order.
pub(crate) struct Graph<'w> {
    pub world: &'w World<'w>,
    pub templates: Vec<Definition<'w>>,
    /// The objects that are named, but have not been looked up.
    pub wanted: BTreeSet<ObjectRef>,
    /// Templates are told apart by address, since inline ones have no name.
    ids: HashMap<*const Value, usize>,
    parameters: MapScope,
    /// Whether to follow a name that only the run can fill to every template that fits it.
    follows_tags: bool,
    /// Templates that get their ids after all others. See [`Self::follow`].
    last: Vec<Definition<'w>>,
}

/// Notes whether an expression asked for more than the workflow's parameters.
struct Watched<'s> {
    parameters: &'s MapScope,
    needs_run: Cell<bool>,
}

impl Scope for Watched<'_> {
    fn get(&self, name: &str) -> Lookup<'_> {
        let is_other = name.starts_with("workflow.") && !name.starts_with("workflow.parameters");
        self.needs_run.update(|needs| needs || is_other);
        self.parameters.get(name)
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        self.parameters.names(prefix)
    }

    fn now(&self) -> Time {
        self.needs_run.set(true);
        self.parameters.now()
    }

    fn random_seed(&self) -> Seed {
        self.needs_run.set(true);
        self.parameters.random_seed()
    }
}

impl<'w> Graph<'w> {
    /// What the workflow can run.
    pub fn reachable(world: &'w World<'w>) -> Self {
        Self::new(world, &[], true)
    }

    /// That, and also the workflow's other templates and what they call.
    pub fn whole(world: &'w World<'w>) -> Self {
        Self::new(world, &world.local.templates, true)
    }

    /// The part of [`Self::whole`] that is called by its full name, which is all that Argo validates.
    pub fn named(world: &'w World<'w>) -> Self {
        Self::new(world, &world.local.templates, false)
    }

    fn new(world: &'w World<'w>, roots: &'w [Entry], follows_tags: bool) -> Self {
        let parameters = world.parameters.iter();
        let parameters =
            parameters.map(|(name, value)| (format!("workflow.parameters.{name}"), value.as_str()));
        let mut graph = Self {
            world,
            templates: Vec::new(),
            wanted: BTreeSet::new(),
            ids: HashMap::new(),
            parameters: parameters.collect(),
            follows_tags,
            last: Vec::new(),
        };
        for entry in roots {
            graph.add(Definition::new(&world.local, entry));
        }
        let top = hooks(&world.get("hooks"), world.get("onExit")).into_values();
        for at in [world.get("entrypoint")].into_iter().chain(top) {
            graph.follow(&Call { unit: &world.local, at });
        }
        let mut open_references = Vec::new();
        let mut next = 0;
        while let Some(Definition { unit, at, .. }) = graph.templates.get(next).cloned() {
            for site in sites(&at) {
                for at in [site.clone()].into_iter().chain(site_hooks(&site).into_values()) {
                    if at.value["templateRef"]["name"].as_str().is_some_and(|name| name.contains("{{")) {
                        open_references.push((at.value, site.value));
                    }
                    graph.follow(&Call { unit, at });
                }
            }
            next += 1;
            if next == graph.templates.len() {
                std::mem::take(&mut graph.last).into_iter().for_each(|template| graph.add(template));
            }
        }
        graph.guess_objects(&open_references);
        graph
    }

    pub fn id(&self, template: &Definition<'w>) -> usize {
        self.ids[&std::ptr::from_ref(template.at.value)]
    }

    pub fn contains(&self, template: &Value) -> bool {
        self.ids.contains_key(&std::ptr::from_ref(template))
    }

    /// `text` with the workflow's parameters filled in.
    pub fn fill(&self, text: &str) -> String {
        tags::render(text, &self.parameters, Unresolved::Defer).map_or_else(|_| text.to_owned(), Into::into)
    }

    /// The same, but what depends on the time, on chance or on other variables is left to the run.
    fn fill_name(&self, name: &str) -> String {
        let scope = Watched { parameters: &self.parameters, needs_run: Cell::new(false) };
        let filled =
            tags::render(name, &scope, Unresolved::Defer).map_or_else(|_| name.to_owned(), Into::into);
        if scope.needs_run.get() && !filled.contains("{{") { name.to_owned() } else { filled }
    }

    pub fn callee(&self, call: &Call<'w>) -> Callee<'w> {
        let Call { unit, at } = call;
        if at.value.is_string() {
            self.by_name(unit, at)
        } else if let Some(reference) = at.find("templateRef") {
            self.by_reference(&reference)
        } else if let Some(at) = at.find("inline") {
            Callee::Template(Definition { unit, at, problems: &[], inline: true })
        } else {
            self.by_name(unit, &at.get("template"))
        }
    }

    fn by_name(&self, unit: &'w Unit, written: &At<'w>) -> Callee<'w> {
        let Some(name) = written.value.as_str().map(|name| self.fill_name(name)) else {
            return Callee::Unspecified;
        };
        if name.contains("{{") {
            let candidates =
                matching(unit, &name).map(|(name, template)| (name.to_owned(), template)).collect();
            return Callee::Named { name, candidates };
        }
        match unit.by_name.get(&name) {
            Some(index) => Callee::Template(Definition::new(unit, &unit.templates[*index])),
            None => Callee::NoTemplate { unit, name, field: written.field.clone() },
        }
    }

    /// Where the object's name has tags too, the names are `<object>/<template>`.
    fn by_reference(&self, reference: &At<'w>) -> Callee<'w> {
        let Some(mut object) = template_object(reference.value) else { return Callee::Unspecified };
        object.name = self.fill(&object.name);
        if object.name.contains("{{") {
            let template = self.fill(reference.text("template"));
            let mut candidates = Vec::new();
            let known = self.world.library.iter().map(|(known, _)| known);
            for known in known
                .filter(|known| known.kind == object.kind && fits(&known.name, &object.name))
                .collect::<BTreeSet<_>>()
            {
                let found = self.world.unit(known).into_iter().flat_map(|unit| matching(unit, &template));
                candidates.extend(found.map(|(name, found)| (format!("{}/{name}", known.name), found)));
            }
            return Callee::Named { name: format!("{}/{template}", object.name), candidates };
        }
        match self.world.unit(&object) {
            Some(unit) => self.by_name(unit, &reference.get("template")),
            None => Callee::NoObject(object, reference.field.key("name")),
        }
    }

    fn follow(&mut self, call: &Call<'w>) {
        match self.callee(call) {
            Callee::Template(template) => self.add(template),
            Callee::Named { .. } if !self.follows_tags => {}
            Callee::Named { name, candidates } => {
                // Version 0.1.0 filled every name that it could, and its stored runs have the ids of that.
                let filled = self.fill(&name);
                let was_filled = candidates.iter().any(|(name, _)| *name == filled);
                for (name, template) in candidates {
                    if was_filled && name != filled { self.last.push(template) } else { self.add(template) }
                }
            }
            Callee::NoObject(object, _) => self.want(object),
            Callee::NoTemplate { .. } | Callee::Unspecified => {}
        }
    }

    fn add(&mut self, template: Definition<'w>) {
        self.ids.entry(template.at.value).or_insert_with(|| {
            self.templates.push(template);
            self.templates.len() - 1
        });
    }

    fn want(&mut self, object: ObjectRef) {
        if is_object_name(&object.name) && !self.world.was_looked_up(&object) {
            self.wanted.insert(object);
        }
    }

    /// A run's templates are frozen before it starts, so an object's name that has tags is tried with
    /// every value that the manifests spell out for them: items, arguments and defaults.
    fn guess_objects(&mut self, references: &[(&Value, &Value)]) {
        if references.is_empty() {
            return;
        }
        let values = self.written_values();
        for (call, site) in references {
            let Some(ObjectRef { kind, name }) = template_object(&call["templateRef"]) else { continue };
            let mut pending = vec![self.fill(&name)];
            let mut seen = BTreeSet::new();
            while let Some(name) = pending.pop() {
                let Some((before, tag, after)) = first_tag(&name) else {
                    self.want(ObjectRef { kind, name });
                    continue;
                };
                let options = match tag.strip_prefix("inputs.parameters.") {
                    Some(parameter) => values.get(parameter).cloned().unwrap_or_default(),
                    None => item_values(tag, site),
                };
                let names = options.iter().map(|option| format!("{before}{option}{after}"));
                pending.extend(names.filter(|name| {
                    name.len() < 1024 && seen.len() < MAX_GUESSES && seen.insert(name.clone())
                }));
            }
        }
    }

    /// Every value that is given to a parameter, by the parameter's name.
    fn written_values(&self) -> BTreeMap<&'w str, BTreeSet<String>> {
        let mut values: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        let mut note = |declared: &'w Value, site: &Value| {
            for parameter in list(&declared["parameters"]) {
                let known = values.entry(parameter["name"].as_str().unwrap_or_default()).or_default();
                for text in ["value", "default"].into_iter().filter_map(|key| parameter[key].as_str()) {
                    known.extend(tags::sole_tag(text).into_iter().flat_map(|tag| item_values(tag, site)));
                    known.insert(self.fill(text));
                }
            }
        };
        note(&self.world.spec["arguments"], &Value::Null);
        for template in &self.templates {
            note(&template.at.value["inputs"], &Value::Null);
            sites(&template.at).for_each(|site| note(&site.value["arguments"], site.value));
        }
        values
    }
}

fn item_values(tag: &str, site: &Value) -> BTreeSet<String> {
    let items = list(&site["withItems"]).iter();
    match tag.strip_prefix("item.") {
        Some(key) => items.filter_map(|item| scalar(&item[key])).collect(),
        None if tag == "item" => items.filter_map(scalar).collect(),
        None => BTreeSet::new(),
    }
}

fn first_tag(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once("{{")?;
    let (tag, after) = rest.split_once("}}")?;
    Some((before, tag.trim(), after))
}

fn matching<'w>(unit: &'w Unit, pattern: &str) -> impl Iterator<Item = (&'w str, Definition<'w>)> {
    let names = unit.by_name.iter().filter(move |(name, _)| fits(name, pattern));
    names.map(|(name, index)| (name.as_str(), Definition::new(unit, &unit.templates[*index])))
}

/// Whether the tags in `pattern` could be filled so as to give `name`.
pub(crate) fn fits(name: &str, pattern: &str) -> bool {
    match (pattern.split_once("{{"), pattern.rsplit_once("}}")) {
        (Some((before, _)), Some((_, after))) => name.starts_with(before) && name.ends_with(after),
        _ => name == pattern,
    }
}
