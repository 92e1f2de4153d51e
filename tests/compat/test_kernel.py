"""Output finds its cell in whichever ipykernel is installed, and in a shell like xeus-python's."""

from tests.support import run_script


def test_a_thread_puts_output_under_an_earlier_cell(kernel):
    first = kernel.run("from mpnb._compat.kernel import Cell; import sys; cell = Cell()")
    second = kernel.run("""
        import threading
        def late():
            cell.write(sys.stdout, "text")
            cell.display({"text/plain": "display"})
            cell.clear(True)
        thread = threading.Thread(target=late)
        thread.start(); thread.join()
        print(cell.id)
        display("own")
    """)
    kernel.wait(lambda: first.stdout and first.contents("clear_output"))
    assert (first.stdout, first.displays) == ("text", [{"text/plain": "display"}])
    assert (second.stdout, second.displays) == (f"{first.id}\n", [{"text/plain": "'own'"}])


def test_a_shell_like_xeus_pythons(tmp_path):
    """It is a plain InteractiveShell. Its kernel has `get_parent`, and no session or event loop."""
    done = run_script(
        tmp_path,
        """
        import types
        from IPython.core.displaypub import DisplayPublisher
        from IPython.core.interactiveshell import InteractiveShell

        shown = []

        class Publisher(DisplayPublisher):
            def publish(self, data, metadata=None, source=None, *, transient=None, update=False):
                shown.append(data)

        shell = InteractiveShell.instance(display_pub_class=Publisher)
        shell.kernel = types.SimpleNamespace(
            get_parent=lambda: {"header": {"msg_id": "one"}},
            comm_manager=types.SimpleNamespace(register_target=lambda *_: None),
        )
        shell.run_cell('''
        import mpnb
        def task(x):
            print("printed")
            display("shown")
            return x
        print(mpnb.Pool(1, show=True).map(task, [7]))
        ''').raise_error()
        assert {"text/plain": "'shown'"} in shown
        assert "task (map) 1 / 1" in shown[-1]["text/plain"] and "text/html" in shown[-1]
        """,
        IPYTHONDIR=str(tmp_path),
    )
    assert (done.stdout, done.stderr) == ("printed\n[7]\n", "")
