"""What `make cluster` shows. `check_install` and `check_changes` each take an empty `Release`."""

import base64
import secrets
from contextlib import contextmanager

import numpy as np
from release import TIMEOUT_SECONDS
from shell import ROOT, log, wait_for

from helpers import assert_same_audio
from voxmesh.core.settings import STAGES, Settings
from voxmesh_services.gateway.routing.detectors import TURN_MODEL_FILE

# The changes start many pods, so they run without the two stages that import torch. A call needs a thinker, but
# speaks exact words here, so this one's server is never asked.
OLD_STAGES = "--set=only={speech}"
NEW_STAGES = "--set=only={speech,text},stages.thinker.options.thinker_url=http://127.0.0.1:9/v1"
PATIENT_PROBES = "--set=defaults.probeTimeoutSeconds=60"
KEY_SECRET = "--set=apiKey.existingSecret=callers"


def check_install(release, image, flags):
    release.deploy("install", image, "--wait", PATIENT_PROBES, *flags)
    check_pods(release)
    check_helm_test(release)
    client = release.start_client(image)
    assert client("status")["http_status"] == 401
    key = release.kubectl("get", "secret", "voxmesh-secrets", "--output=jsonpath={.data.api-key}")
    client("use_key", base64.b64decode(key).decode())
    check_spoken_question(client)


def check_changes(release, old_image, image):
    """Follows the steps of CHANGELOG.md and docs/kubernetes.md, from the last release to this tree and back."""
    release.deploy("install", old_image, "--wait", OLD_STAGES)
    client = release.start_client(image)
    assert client("status")["http_status"] == 200
    key = secrets.token_hex()
    release.kubectl("create", "secret", "generic", "callers", f"--from-literal=api-key={key}")
    client("use_key", key)

    check_helm_rollback(release, client, image)
    check_new_link_version(release, client, image)
    client("use_key", "")
    assert client("status")["http_status"] == 401
    client("use_key", key)
    check_turn_model_download(release)
    speech = undisturbed_speech(client)
    check_deleted_talker(release, client, speech)
    check_scaling(release, client, speech)
    check_upgrade(release, client, image, speech)
    check_going_back(release, client, old_image)


def check_pods(release):
    for name, pod in release.pods().items():
        [container] = pod["spec"]["containers"]
        assert all("grpc" in container[probe] for probe in ("startupProbe", "readinessProbe", "livenessProbe"))
        folders = " ".join(mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly"))
        script = f"for folder in {folders}; do rm $(mktemp -p $folder) || exit; done; touch /var/tmp/file 2>&1; id -u"
        output = release.kubectl("exec", name, "--", "sh", "-c", script)
        assert "Read-only file system" in output and output.split()[-1] == "10001", output
        log(f"ok: {name} passes its gRPC probes, has a read-only root, and can write to {folders}")


def check_helm_test(release):
    logs = release.helm("test", "voxmesh", "--logs")
    assert "heard: please tell me the capital of france" in logs.lower(), logs
    log("ok: helm test")


def check_spoken_question(client):
    audio = {"data": base64.b64encode((ROOT / "examples/question.wav").read_bytes()).decode(), "format": "wav"}
    client("begin_reply", {"type": "input_audio", "input_audio": audio})
    reply = client("end_reply")
    assert "Paris" in reply["text"], reply["text"]
    assert len(audible_samples(reply["audio"])) > 12000
    log(f"ok: a spoken question is answered with {reply['text']!r}")


def check_turn_model_download(release):
    code = "import sys; from voxmesh.weights.hub import hub_file; print(hub_file(*sys.argv[1:]))"
    source = Settings.model_fields["turn_model"].default
    path = release.kubectl("exec", "deployment/voxmesh-gateway", "--", "python", "-c", code, source, TURN_MODEL_FILE)
    log(f"ok: the gateway's pod can download its turn model, to {path.strip()}")


def check_helm_rollback(release, client, image):
    old_pods = release.pods().keys()
    with no_request_fails("an upgrade that cannot be scheduled is undone with helm rollback", release, client):
        release.deploy("upgrade", image, OLD_STAGES, KEY_SECRET, "--set=defaults.nodeSelector.pool=missing")
        wait_for("the new pods", lambda: len(release.pods()) == 2 * len(old_pods), TIMEOUT_SECONDS)
        release.helm("rollback", "voxmesh", "--wait")
        wait_for("the new pods to go", lambda: release.pods().keys() == old_pods, TIMEOUT_SECONDS)


def check_new_link_version(release, client, image):
    with no_request_fails("the last release is upgraded to this tree", release, client):
        replace_link_version(release, image, NEW_STAGES, PATIENT_PROBES, KEY_SECRET, first_step=())


def check_going_back(release, client, old_image):
    waits = [f"--set=stages.{stage}.minReadySeconds={TIMEOUT_SECONDS}" for stage in STAGES]
    with no_request_fails("this tree is rolled back to the last release", release, client):
        replace_link_version(release, old_image, OLD_STAGES, KEY_SECRET, first_step=waits)
    audible_samples(client("say", "Hello."))


def check_deleted_talker(release, client, speech):
    with nothing_lost("the only talker pod is deleted", release, client, speech):
        [name] = release.pods("talker")
        release.kubectl("delete", "pod", name)
        release.wait_for_rollout("talker")


def check_scaling(release, client, speech):
    def talkers_in_use():
        return sum(entry["stage"] == "talker" and entry["serving"] for entry in client("status")["stages"])

    def scale_to(num_replicas):
        release.kubectl("scale", "deployment/voxmesh-talker", f"--replicas={num_replicas}")
        release.wait_for_rollout("talker")
        wait_for(
            "the talkers", lambda: len(release.pods("talker")) == talkers_in_use() == num_replicas, TIMEOUT_SECONDS
        )

    with nothing_lost("the talker is scaled up, and down again", release, client, speech):
        [name] = release.pods("talker")
        scale_to(2)
        # The scale-down then takes the pod that holds the open speech.
        release.kubectl("annotate", "pod", name, "controller.kubernetes.io/pod-deletion-cost=-1")
        scale_to(1)
        assert name not in release.pods()


def check_upgrade(release, client, image, speech):
    client("open_call")
    first_reply = client("say_in_call", "Hello.")
    old_pods, [old_gateway] = set(release.pods()), release.pods("gateway")
    with nothing_lost("helm upgrade replaces every pod", release, client, speech):
        change = "--set=defaults.podAnnotations.round=second"
        release.deploy("upgrade", image, "--wait", NEW_STAGES, PATIENT_PROBES, KEY_SECRET, change)
        release.wait_until_gone(old_pods - {old_gateway})
    assert "deletionTimestamp" in release.pods()[old_gateway]["metadata"]
    audible_samples(client("say_in_call", "Goodbye.")["audio"])
    assert client("recall", first_reply["id"]).strip() == "Hello."
    client("close_call")
    release.wait_until_gone({old_gateway})
    log("ok: an open call went on with its history on the new stages, and its gateway ended after it")


def replace_link_version(release, image, *flags, first_step):
    old_pods, old_gateways = set(release.pods()), set(release.pods("gateway"))
    release.deploy("upgrade", image, *flags, *first_step)
    release.wait_for_rollout("gateway")
    release.wait_until_gone(old_gateways)
    new_pods = release.pods().keys() - old_pods
    release.deploy("upgrade", image, *flags, "--wait")
    release.wait_until_gone(old_pods)
    assert release.pods().keys() == new_pods, "the second upgrade replaces no pod"
    assert all(pod["spec"]["containers"][0]["image"].endswith(image.tag) for pod in release.pods().values())


def undisturbed_speech(client):
    client("begin_speech")
    return client("end_speech")


def audible_samples(audio):
    samples = np.frombuffer(base64.b64decode(audio), "<i2") / 32768
    assert samples.max(initial=0) > 0.1, "the speech is silent"
    return samples


def assert_same_speech(audio, expected_audio):
    """The vocoder's chunks depend on timing. With the default 16 bits, another chunk size alone moves a sample by 2e-3.

    A lost or repeated sample is far beyond that.
    """
    samples, expected_samples = audible_samples(audio), audible_samples(expected_audio)
    assert_same_audio(samples, expected_samples, 5e-3)
    log(f"ok: {len(samples)} samples are within {abs(samples - expected_samples).max():.0e} of undisturbed speech")


@contextmanager
def nothing_lost(event, release, client, expected_speech):
    """A speech that begins before the event and ends after it must be the same as an undisturbed one."""
    client("begin_speech")
    with no_request_fails(event, release, client):
        yield
    assert_same_speech(client("end_speech"), expected_speech)


@contextmanager
def no_request_fails(event, release, client):
    log(f"Next, {event}")
    client("begin_traffic")
    yield
    outcomes = client("end_traffic")
    assert set(outcomes) == {"ok"}, outcomes
    statuses = [status for pod in release.pods().values() for status in pod["status"]["containerStatuses"]]
    assert not any(status["restartCount"] for status in statuses), statuses
    log(f"ok: {event}, and none of {len(outcomes)} requests fails")
