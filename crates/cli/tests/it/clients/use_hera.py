"""Uses the API as a Hera user would."""

import os
import time

from hera.exceptions import AlreadyExists, BadRequest, NotFound
from hera.shared import global_config
from hera.workflows import Container, CronWorkflow, Parameter, Step, Steps, Suspend, Workflow, WorkflowsService, WorkflowTemplate
from hera.workflows.models import WorkflowResumeRequest

global_config.host = os.environ["API"]
global_config.token = os.environ["TOKEN"]
global_config.namespace = os.environ["NAMESPACE"]
service = WorkflowsService()


def raises(kind, call):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


def until(name, holds):
    while not ((status := service.get_workflow(name).status) and holds(status)):
        time.sleep(0.1)


def echo():
    return Container(name="echo", image="busybox", command=["echo"], inputs=[Parameter(name="word", default="x")])


with Workflow(generate_name="hera-", entrypoint="main") as workflow:
    say, gate = echo(), Suspend(name="gate")
    with Steps(name="main"):
        say(arguments={"word": "{{item}}"}, with_items=["a", "b"])
        Step(name="gate", template=gate)

workflow.lint()
name = workflow.create().metadata.name
# Hera's own wait raises if its first look finds no phase, which a busy machine could cause.
until(name, lambda status: any(node.type == "Suspend" and node.phase == "Running" for node in (status.nodes or {}).values()))
service.resume_workflow(name, WorkflowResumeRequest())
status = workflow.wait(poll_interval=1).status
print(status.phase, *sorted(node.display_name for node in status.nodes.values() if node.type == "Pod"))

assert [item.metadata.name for item in service.list_workflows().items] == [name]
assert [item.metadata.name for item in service.list_archived_workflows(namespace=service.namespace).items] == [name]
assert "tiphys" in service.get_version().version
assert service.get_user_info().subject == "admin"
raises(NotFound, lambda: service.get_workflow("absent"))
assert "typo" in raises(BadRequest, Workflow(name="bad", entrypoint="typo", templates=[echo()]).create)

# The first update creates, and the second replaces.
template = WorkflowTemplate(name="template", entrypoint="echo", templates=[echo()])
cron = CronWorkflow(name="cron", schedules=["0 0 29 2 *"], entrypoint="echo", templates=[echo()])
for kept in (template, cron):
    kept.update()
    kept.labels = {"version": "2"}
    try:
        updated = kept.update()
    except AlreadyExists:  # The coordinator wrote a new cron's status between Hera's read and its write.
        updated = kept.update()
    assert updated.metadata.labels["version"] == "2"
until(template.create_as_workflow().metadata.name, lambda status: status.phase == "Succeeded")
service.delete_workflow(name, force=False)
