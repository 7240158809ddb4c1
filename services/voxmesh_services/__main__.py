from voxmesh_services.cli.main import main

main(prog_name="voxmesh")
