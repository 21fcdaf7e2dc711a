//! Each reason is a quotation from `docs/compatibility.md`, and a test checks that.

pub type Reason = &'static str;

macro_rules! reasons {
    ($($name:ident = $quotation:literal;)*) => {
        $(pub const $name: Reason = $quotation;)*
        #[cfg(test)]
        pub const ALL: &[Reason] = &[$($name),*];
    };
}

reasons! {
    CANNOT_START = "A step that cannot start, as when its arguments or `when` cannot be resolved";
    CHAINED = "An input that reads an input that reads another, or a path that reads a path";
    DAEMON_BLOCKS = "A daemon under a template's `parallelism: 1`";
    DAEMON_EXIT_CODE = "A killed daemon always has its `exitCode`";
    DAG_EXPORTS = "`globalName` on a DAG's output";
    DISPLAY_NAME = "The `display-name` annotation";
    EMPTIED_OUTPUTS = "The unwritten outputs of a failed step that has an exit hook";
    EMPTY_LOOP = "The outputs of a loop in which no item succeeded";
    FINISHED_AT = "A node that has ended always has `finishedAt`";
    FOREIGN_TAG = "A foreign tag in a looped step";
    GC_STATUS = "There are no GC pods and no task results to list";
    GLOBALS_IN_OUTPUT = "`workflow.*` in an output's `expression` or `fromExpression`";
    HANDLER_AFTER_ERROR = "The exit handler after an entrypoint that could not start";
    HIDDEN_FAILURE = "An Omitted task after a failed one whose last node has not failed";
    HOOK_ARGUMENT = "A hook's argument that reads its step's";
    HOOK_OF_ERROR = "The exit hook of a task whose outputs failed";
    HOOK_OF_LOOP = "A looped step with a hook that reads an absent output";
    HOOK_ON_LOOP = "A hook's expression on a loop of steps";
    HOOK_WITHOUT_ROOM = "A hook that has to wait for the template's `parallelism`";
    HOOKS_OF_TASKS = "The hooks of a loop of tasks";
    HTTP_POD = "Each step [is a pod](executor.md#http)";
    INHERITED_FAILURE = "A Skipped or Omitted task after a template whose last step failed";
    INLINE = "An expression in an `inline` template that reads its own inputs";
    INLINE_DAEMON = "An `inline` daemon";
    INLINE_LOOP = "The outputs of a loop over an `inline` template";
    INLINE_TAG = "A tag for an `inline` template's own inputs, outputs, pod or name";
    LAST_DAEMON = "A daemon that ends a DAG, after a task that failed under `continueOn`";
    LATER_DEFAULTS = "The defaults of a failed step's outputs";
    MEMBER_VOLUME = "A volume that only a member of a `containerSet` mounts";
    MISSED_HOOK = "A lifecycle hook of a task that is no single pod, when no pod follows it directly";
    MIXED_PASSES = "An expression with both `retries`";
    NEVER_CAME = "An output that never came";
    NO_ITEMS = "The arguments of a loop with no items";
    OLDER_SPELLING = "The older spellings `mutex` and `semaphore`";
    OPTIONAL_ARTIFACT = "A skipped step's artifact as an `optional` argument";
    OPTIONAL_INPUT = "A skipped step's artifact for an `optional` input";
    OUTBOUND_NODES = "A template that `failFast` ends has `outboundNodes`";
    OWN_ARCHIVE = "An artifact in a template's own `archiveLocation`";
    POD_DEADLINE = "A pod's `activeDeadlineSeconds`";
    POD_NAME = "`{{pod.name}}` in the workflow's `podMetadata` or `podSpecPatch`";
    QUOTED_ITEM = "A loop's `when` with `'{{item}}'` in quotes";
    REFUSED = "is refused by name";
    REFUSED_EARLY = "A mistake that would fail a step in Argo once it got there";
    REPARSED = "An expression that reaches its place through another tag";
    RUN_AGAIN = "A lifecycle hook on a step with a `retryStrategy`";
    SKIPPED_RESULT = "The `result` of a skipped step, or its artifact in an expression or with a `subPath`";
    TAG_AS_TEXT = "An expression that reads a value which still holds a tag";
    TAGGED_ITEM = "An item that holds a tag";
    TAGGED_NAME = "The name of a step or an output, with a parameter that comes from a ConfigMap or from another";
}
