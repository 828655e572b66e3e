"""The file requests that leave nothing behind in the agent, and so work in a container too."""

from functools import partial

from sandlot_guest import protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.files import folders
from sandlot_guest.files.single import Files
from sandlot_guest.files.tree_upload import TreeUpload
from sandlot_guest.files.watch import Watch
from sandlot_guest.loop import Loop
from sandlot_guest.server import Handler


def file_handlers(loop: Loop, accounts: Accounts) -> dict[int, Handler]:
    files = Files(accounts)
    return {
        protocol.READ_FILE: files.read,
        protocol.WRITE_FILE: files.write,
        protocol.WRITE_WITH_METADATA: files.write,
        protocol.REMOVE_FILE: files.remove,
        protocol.WRITE_TREE: partial(TreeUpload.begin, accounts),
        protocol.WATCH_FOLDER: partial(Watch, loop, accounts),
        protocol.STAT: folders.handler(accounts, folders.stat_path),
        protocol.LIST_FOLDER: folders.handler(accounts, folders.list_folder),
        protocol.MAKE_FOLDER: folders.handler(accounts, folders.make_folder),
        protocol.CHANGE_MODE: folders.handler(accounts, folders.change_mode),
        protocol.CHANGE_OWNER: folders.handler(accounts, folders.change_owner),
        protocol.MOVE: folders.handler(accounts, folders.move),
        protocol.REMOVE_TREE: folders.handler(accounts, folders.remove_tree),
        protocol.READ_TREE: folders.handler(accounts, folders.read_tree),
    }
